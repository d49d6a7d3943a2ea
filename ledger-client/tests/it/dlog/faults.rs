//! Writers that lose a reply, their lock or a bookie.

use std::collections::BTreeSet;
use std::sync::Arc;

use curator_test::{BookKeeper, Match, Op, ZooKeeper, within};
use futures::TryStreamExt;
use ledger_client::dlog::{DlogError, Dlsn, LogStream, Namespace, Start};
use ledger_client::{LedgerId, Result};
use parking_lot::Mutex;

use super::{all, create, new_stream, next, node, refusal, session};
use crate::support::patient;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LoseRequest,
    LoseReply,
    /// Until a successor has written. Then it goes on.
    PauseBefore,
    PauseAfter,
}

/// Makes every kind of change to a stream.
async fn live(stream: LogStream, told: Arc<Mutex<Vec<(Dlsn, String)>>>) -> Result<()> {
    let writer = stream.writer().await?;
    for payload in ["a", "b"] {
        let dlsn = writer.append(payload).await?;
        told.lock().push((dlsn, payload.into()));
        writer.roll().await?;
    }
    writer.truncate(Dlsn::new(2, 0, 0)).await?;
    writer.purge().await?;
    writer.close().await
}

#[tokio::test]
async fn a_fault_at_any_write_loses_no_record_and_leaks_no_ledger() {
    let faults = [Fault::LoseRequest, Fault::LoseReply, Fault::PauseBefore, Fault::PauseAfter];
    futures::future::join_all(faults.map(at_each_write)).await;
}

async fn at_each_write(fault: Fault) {
    // A cluster of its own, so that every ledger can be accounted for.
    let server = ZooKeeper::embedded();
    let (cluster, proxy) = (BookKeeper::embedded(&server, 3).await, server.proxy());
    let namespace = create(&server, &cluster, "/ns").await.unwrap();
    let (bk, zk) = (namespace.ledgers(), namespace.ledgers().zookeeper());
    let uri = format!("distributedlog://{}/ns", server.connect_string()).parse().unwrap();
    for step in 0.. {
        let far = Namespace::connect_with(&uri, patient(), |_| session(proxy.connect_string()));
        let (far, stream) = (far.await.unwrap(), namespace.stream("s").unwrap());
        stream.create().await.unwrap();
        let is_before = matches!(fault, Fault::LoseRequest | Fault::PauseBefore);
        let is_pause = matches!(fault, Fault::PauseBefore | Fault::PauseAfter);
        let writes = (if is_before { Match::requests() } else { Match::replies() })
            .when(|frame| matches!(frame.op, Op::Multi | Op::Create | Op::SetData | Op::Delete))
            .when(|frame| *frame.paths != ["/"]);
        let rule = proxy.on(writes).skip(step);
        let rule = if is_pause { rule.hold() } else { rule.cut() };
        let told = Arc::<Mutex<Vec<_>>>::default();
        let mut victim = tokio::spawn(live(far.stream("s").unwrap(), told.clone()));
        let ended = tokio::select! {
            ended = &mut victim => Some(ended.unwrap()),
            _ = rule.fired(), if is_pause => None,
        };
        let (has_fired, case) = (rule.has_fired(), format!("{fault:?} at write {step}"));
        if let Some(ended) = ended {
            ended.expect(&case);
            assert_eq!(all(&stream).await, "b", "{case}");
        } else {
            let lock = node(&stream, "lock");
            for name in zk.children(&lock).await.unwrap().names {
                zk.delete(format!("{lock}/{name}")).await.unwrap();
            }
            let heir = stream.writer().await.unwrap();
            let dlsn = heir.append("heir").await.unwrap();
            told.lock().push((dlsn, "heir".into()));
            heir.close().await.unwrap();
            rule.release();
            let ended = within("the victim ends", victim).await.unwrap();
            assert!(
                ended.as_ref().err().is_none_or(|error| error.is_fenced()),
                "{case}: {ended:?}"
            );
        }
        far.close().await;

        let first = stream.info().await.unwrap().first;
        let read = stream.read(Start::Oldest);
        let read =
            read.map_ok(|it| (it.dlsn(), String::from_utf8_lossy(it.payload()).into_owned()));
        let read: BTreeSet<_> = read.try_collect().await.unwrap();
        let kept = told.lock().iter().filter(|(dlsn, _)| *dlsn >= first).cloned().collect();
        assert!(first <= Dlsn::new(2, 0, 0) && read == kept, "{case}: {read:?}, not {kept:?}");
        stream.delete().await.unwrap();
        let left: Vec<LedgerId> = bk.list_ledgers().try_collect().await.unwrap();
        assert_eq!(left, [], "{case}");
        if !has_fired {
            return assert!(step > 14, "{case}");
        }
    }
}

#[tokio::test]
async fn an_idle_writer_hears_that_its_session_has_ended() {
    let (namespace, stream) = new_stream().await;
    let writer = stream.writer().await.unwrap();
    writer.append("a").await.unwrap();
    let session = namespace.ledgers().zookeeper().session();
    let server = ZooKeeper::shared().await;
    server.expire_session(session.id().unwrap().0, &session.password().unwrap()).await;
    let ended = within("the writer stops", writer.closed()).await;
    assert!(matches!(refusal(ended), DlogError::LockLost { .. }));
    assert!(!writer.append("x").await.unwrap_err().may_have_written());
    stream.writer().await.unwrap().append("b").await.unwrap();
    assert_eq!(all(&stream).await, "ab");
}

#[tokio::test]
async fn a_ledger_that_is_fenced_by_no_successor_is_followed_by_a_new_segment() {
    let (namespace, stream) = new_stream().await;
    let (bk, writer) = (namespace.ledgers(), stream.writer().await.unwrap());
    writer.append("a").await.unwrap();
    let mut tail = stream.tail(Start::Oldest);
    next(&mut tail).await.unwrap();
    let open = bk.zookeeper().get(node(&stream, "ledgers/inprogress_000000000000000001")).await;
    let open = String::from_utf8(open.unwrap().data.into()).unwrap();
    // Autorecovery does this to an open ledger that has lost a bookie.
    bk.open_ledger(open.split(';').nth(1).unwrap().parse::<u64>().unwrap())
        .recover()
        .await
        .unwrap();
    assert_eq!(writer.append("b").await.unwrap(), Dlsn::new(2, 0, 0));
    assert_eq!([next(&mut tail).await.unwrap(), all(&stream).await], ["b", "ab"]);
}
