//! Bookies that die, stall and lie, and writers that die.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use curator_test::{BookKeeper, Match, Process, ZooKeeper, eventually, pending_until, within};
use futures::{FutureExt, StreamExt, stream};
use ledger_client::{Bytes, EntryId, Error, LedgerId};

use crate::support::{ADD, BATCH_READ, Rig, SHORT, append, assert_entries, assert_recovers};
use crate::support::{client, client_behind_proxy, patient, payload, v2};

/// Changes the last payload in a frame, if there is one.
pub(crate) fn corrupt(frame: &mut Vec<u8>) {
    if let Some(at) = frame.windows(6).rposition(|bytes| bytes == b"<entry") {
        frame.splice(at..=at, *b"!");
    }
}

#[tokio::test]
async fn killing_a_bookie_during_writes_loses_nothing() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().max_pending_bytes(50_000)).await;
    let writer = bk.create_ledger().await.unwrap();
    let (first, rest) = (append(&writer, 0..300), append(&writer, 300..2000));
    first.await.unwrap();
    let victim = rig.member(&writer.metadata(), 1);
    victim.kill();
    rest.await.unwrap();

    assert_eq!(writer.metadata().fragments().len(), 2);
    assert_ne!(rig.member(&writer.metadata(), 1).id(), victim.id());
    assert_recovers(&rig.client().await, writer.id(), 2000).await;
}

#[tokio::test]
async fn pausing_a_bookie_during_writes_loses_nothing() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().max_pending_bytes(50_000).request_timeout(SHORT)).await;
    let writer = bk.create_ledger().await.unwrap();
    let (first, rest) = (append(&writer, 0..300), append(&writer, 300..1000));
    first.await.unwrap();
    let victim = rig.member(&writer.metadata(), 0);
    victim.pause();
    rest.await.unwrap();
    assert!(writer.metadata().fragments().len() > 1);

    // With a request timeout beyond the test's patience, only speculation gets past the bookie.
    let never = std::time::Duration::from_secs(3600);
    let other = rig.client_with(patient().request_timeout(never)).await;
    writer.close().await.unwrap();
    assert_recovers(&other, writer.id(), 1000).await;
    // Its session could expire before the next test takes the rig.
    victim.resume();
}

/// BookKeeper #1390.
#[tokio::test]
async fn a_bookie_that_fails_after_the_ack_is_replaced() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(3, 3, 2).await.unwrap();
    let slowest = rig.member(&writer.metadata(), 2);
    let held = slowest.proxy().on(v2(Match::requests(), ADD)).hold();
    append(&writer, 0..5).await.unwrap();
    held.fired().await;
    slowest.proxy().sever();
    eventually("it is replaced", async || writer.metadata().fragments().len() > 1).await;
    let fragments = writer.metadata().fragments().to_vec();
    // It may have stored any of the five entries, so the auditor must be made to ask for each.
    assert!(fragments.iter().map(|fragment| fragment.first_entry.0).eq([0, 2, 4, 5]));
    assert_ne!(fragments[3].ensemble[2], fragments[0].ensemble[2]);
    append(&writer, 5..10).await.unwrap();
    assert_recovers(&bk, writer.id(), 10).await;
}

/// BookKeeper #1086.
#[tokio::test]
async fn a_stalled_bookie_and_a_fast_producer_hold_no_more_than_the_limit() {
    const SIZE: usize = 64 << 10;
    const LIMIT: usize = 1 << 20;
    struct Counted(Vec<u8>, Arc<AtomicUsize>);
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Counted {
        fn drop(&mut self) {
            self.1.fetch_sub(SIZE, Ordering::Relaxed);
        }
    }

    let rig = Rig::take().await;
    let bk = rig.client_with(patient().max_pending_bytes(LIMIT)).await;
    let writer = bk.create_ledger().quorum(3, 3, 2).await.unwrap();
    let held = Arc::new(AtomicUsize::new(0));
    let counted = || {
        assert!(held.fetch_add(SIZE, Ordering::Relaxed) <= LIMIT, "the client hoards payloads");
        Bytes::from_owner(Counted(vec![0; SIZE], held.clone()))
    };
    let stalled = rig.member(&writer.metadata(), 0);
    stalled.pause();
    for _ in 0..LIMIT / SIZE {
        writer.append(counted()).await.unwrap();
    }
    assert_eq!(held.load(Ordering::Relaxed), LIMIT, "payloads are shared, not copied");
    assert!(writer.ready().now_or_never().is_none());

    stalled.resume();
    for _ in 0..100 {
        writer.ready().await.unwrap();
        drop(writer.append(counted()));
    }
    assert_eq!(writer.close().await.unwrap().length(), Some((LIMIT + 100 * SIZE) as u64));
    eventually("all is released", async || held.load(Ordering::Relaxed) == 0).await;
}

/// BookKeeper #4789 among others.
#[tokio::test]
async fn corrupt_replies_of_one_replica_are_never_believed() {
    let rig = Rig::take().await;
    for position in 0..2 {
        let bk = rig.client_with(patient().publish_delay(None)).await;
        let writer = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
        append(&writer, 0..300).await.unwrap();
        let liar = rig.member(&writer.metadata(), position);
        let lie = liar.proxy().on(Match::replies()).always().rewrite(corrupt);
        assert_recovers(&bk, writer.id(), 300).await;
        assert!(lie.has_fired());
        drop(lie);
        // Recovery has written back only sound copies.
        rig.member(&writer.metadata(), 1 - position).proxy().sever();
        assert_recovers(&bk, writer.id(), 300).await;
        rig.member(&writer.metadata(), 1 - position).proxy().heal();
    }
}

#[tokio::test]
async fn reads_go_in_batches_where_bookies_hold_runs_unless_turned_off() {
    let rig = Rig::take().await;
    for (ensemble, write, enabled, expected) in
        [(2, 2, true, true), (3, 2, true, false), (3, 1, true, false), (2, 2, false, false)]
    {
        let bk = rig.client_with(patient().batch_reads(enabled)).await;
        let writer = bk.create_ledger().quorum(ensemble, write, write).await.unwrap();
        append(&writer, 0..500).await.unwrap();
        writer.close().await.unwrap();
        assert_entries(writer.reader().read(..), 0..500).await;
        // A speculative read of the previous ledger may reach its proxy only now.
        let ledger = writer.id().0.to_be_bytes();
        let batches = v2(Match::requests(), BATCH_READ).when(move |it| it.body[4..12] == ledger);
        assert_eq!(rig.count(&batches) > 0, expected);
    }
}

/// BookKeeper #4557.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn acks_stay_in_order_while_connections_break_on_other_threads() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().await.unwrap();
    let mut acks = stream::iter(0..3000).map(|entry| writer.append(payload(entry))).buffered(100);
    for entry in 0..3000 {
        assert_eq!(within("an ack", acks.next()).await.unwrap().unwrap(), EntryId(entry));
        if entry % 500 == 250 {
            rig.member(&writer.metadata(), entry as usize % 3).proxy().cut();
        }
    }
    assert_recovers(&bk, writer.id(), 3000).await;
}

#[tokio::test]
async fn a_writer_outlives_a_zookeeper_expiry() {
    let rig = Rig::take().await;
    let (bk, proxy) = client_behind_proxy(rig.root()).await;
    let writer = bk.create_ledger().await.unwrap();
    let session = proxy.session().unwrap();
    proxy.sever();
    ZooKeeper::shared().await.expire_session(session.id, &session.password).await;
    append(&writer, 0..10).await.unwrap();

    // The change of ensemble has to wait for ZooKeeper, and the acks with it.
    rig.member(&writer.metadata(), 0).proxy().sever();
    let mut held_back = Box::pin(append(&writer, 10..20));
    let other = rig.member(&writer.metadata(), 1);
    let has_all = async || other.entries(writer.id().0).await.contains(&19);
    pending_until("the appends", &mut held_back, eventually("another bookie has them", has_all))
        .await;
    proxy.heal();
    held_back.await.unwrap();
    assert_eq!(writer.close().await.unwrap().fragments().len(), 2);
    assert_ne!(proxy.session().unwrap().id, session.id);
    assert_recovers(&bk, writer.id(), 20).await;
}

#[tokio::test]
async fn without_a_spare_the_writer_waits_for_its_bookie_and_then_says_why_it_stopped() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(4, 4, 4).await.unwrap();
    let down = rig.bookie(0);
    let cut = down.proxy().on(v2(Match::requests(), ADD)).cut();
    append(&writer, 0..10).await.unwrap();
    assert!(cut.has_fired());
    assert_recovers(&bk, writer.id(), 10).await;

    let bk = rig.client_with(patient().operation_timeout(SHORT)).await;
    down.proxy().sever();
    let writer = bk.create_ledger().quorum(4, 4, 4).await.unwrap();
    let error = writer.append("stuck").await.unwrap_err();
    assert!(matches!(error.reason(), Error::NotEnoughBookies(_)), "{error}");
    assert!(error.may_have_written() && error.to_string().contains("outcome unknown"), "{error}");
    let expected = format!("4 needed, 4 writable; left out: {} (cannot connect", down.id());
    assert!(error.to_string().contains(&expected), "{error}");
}

const DOOMED_WRITER_URI: &str = "DOOMED_WRITER_URI";

/// Runs itself again as a child process, which writes until it is killed.
#[tokio::test]
async fn killing_the_writer_loses_nothing() {
    if let Ok(uri) = std::env::var(DOOMED_WRITER_URI) {
        let writer = patient().connect(&uri).await.unwrap().create_ledger().await.unwrap();
        let mut acks = stream::iter(0..).map(|entry| writer.append(payload(entry))).buffered(200);
        while let Some(entry) = acks.next().await {
            println!("\nacked {} {}", writer.id(), entry.unwrap());
        }
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "faults::killing_the_writer_loses_nothing", "--nocapture"]);
    command.env(DOOMED_WRITER_URI, BookKeeper::shared().await.uri());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = Process::spawn(command).unwrap();
    let (_input, output) = child.take_pipes().unwrap();
    let acks = BufReader::new(output).lines().map_while(Result::ok).filter_map(|line| {
        let (ledger, entry) = line.strip_prefix("acked ")?.split_once(' ')?;
        Some((ledger.parse::<LedgerId>().ok()?, entry.parse::<EntryId>().ok()?))
    });
    let killed = acks.inspect(|(_, entry)| {
        if entry.0 == 1000 {
            child.kill();
        }
    });
    let (ledger, acked) = killed.max().unwrap();
    assert!(acked.0 >= 1000);

    let bk = client().await;
    let end = bk.open_ledger(ledger).recover().await.unwrap().last_add_confirmed().unwrap();
    assert!(end >= acked);
    assert_recovers(&bk, ledger, end.0 + 1).await;
}
