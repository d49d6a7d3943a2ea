//! Namespaces, appends, truncation, subscribers and deletion.

use std::time::Duration;

use curator_test::{BookKeeper, Match, PATIENCE, ZooKeeper, eventually, within};
use ledger_client::Error;
use ledger_client::dlog::{DlogError, Dlsn, Namespace, Start};

use super::{all, create, fill, new_stream, next, node, refusal, session, text};
use crate::support::patient;

#[tokio::test]
async fn a_namespace_is_found_from_below_and_is_never_bound_twice() {
    // The streams and the ledgers are on different servers.
    let (server, elsewhere) = (ZooKeeper::embedded(), ZooKeeper::embedded());
    let (cluster, other) =
        (BookKeeper::embedded(&elsewhere, 3).await, BookKeeper::embedded(&server, 1).await);
    let uri = |path| format!("distributedlog://{}{path}", server.connect_string());
    let missing = Namespace::connect(&uri("/a/ns")).await;
    assert!(matches!(refusal(missing), DlogError::NoNamespace { .. }));

    let namespace = create(&server, &cluster, "/a/ns").await.unwrap();
    create(&server, &cluster, "/a/ns").await.unwrap();
    for path in ["/a/ns", "/a"] {
        assert!(matches!(
            refusal(create(&server, &other, path).await),
            DlogError::PathInUse { .. }
        ));
    }
    let below = Namespace::connect(&uri("/a/ns/team")).await.unwrap();
    assert!(below.streams().await.unwrap().is_empty());
    fill(&below.stream("x").unwrap(), &["ab"]).await;
    namespace.stream("/team").unwrap().create().await.unwrap();
    assert_eq!(namespace.streams().await.unwrap(), ["team", "team/x"]);
    assert!(namespace.stream("team").unwrap().delete().await.unwrap());
    assert_eq!(all(&namespace.stream("team/x").unwrap()).await, "ab");
    for name in ["", ".pool", "a b", "<default>", "a/", "a/../b"] {
        assert!(namespace.stream(name).is_err(), "{name:?}");
    }
}

#[tokio::test]
async fn an_append_is_read_at_once_and_refusals_leave_the_writer_working() {
    let (_, stream) = new_stream().await;
    assert!(matches!(text(stream.read(Start::Oldest)).await, Err(Error::NoSuchLog { .. })));
    let writer = stream.writer().await.unwrap();
    for txid in 1..20 {
        let dlsn = writer.append_as(txid / 2, txid.to_string()).await.unwrap();
        assert_eq!(text(stream.read(dlsn)).await.unwrap(), txid.to_string());
    }
    assert_eq!(text(stream.read(Start::Txid(8))).await.unwrap(), "16171819");
    assert!(matches!(
        refusal(writer.append_as(8, "x").await),
        DlogError::TxidTooLow { last: 9, .. }
    ));
    assert!(matches!(writer.append_as(u64::MAX / 2, "x").await, Err(Error::InvalidArgument(_))));
    let large = writer.append(vec![0; 1_040_365]).await;
    assert!(matches!(large, Err(Error::RecordTooLarge { limit: 1_040_364, .. })));

    let info = stream.info().await.unwrap();
    assert_eq!((info.records, info.last_txid, info.open_segment), (19, Some(9), Some(1)));
    let mut news = stream.tail(info.end);
    writer.append("new").await.unwrap();
    assert_eq!((next(&mut news).await.unwrap().as_str(), writer.last_txid()), ("new", 10));
    writer.end_stream().await.unwrap();
    writer.end_stream().await.unwrap();
    assert!(matches!(refusal(writer.append("x").await), DlogError::Ended { .. }));
    assert_eq!(text(news).await.unwrap(), "");
    assert_eq!(text(stream.tail(Dlsn::new(2, 0, 0))).await.unwrap(), "");
    for beyond in [Dlsn::new(2, 0, 1), Dlsn::new(1, 500, 0)] {
        assert!(matches!(refusal(text(stream.tail(beyond)).await), DlogError::PastEnd { .. }));
    }
    assert!(stream.info().await.unwrap().has_ended);
}

#[tokio::test]
async fn a_reader_fails_only_if_truncation_has_taken_a_record_from_it() {
    let (namespace, stream) = new_stream().await;
    let places = fill(&stream, &["ab", "cde", "f"]).await;
    let writer = stream.writer().await.unwrap();
    let open = writer.append("g").await.unwrap();
    assert!(matches!(
        refusal(writer.truncate(open.next().next()).await),
        DlogError::PastEnd { .. }
    ));
    assert_eq!(writer.purge_older_than(Duration::from_secs(3600)).await.unwrap(), 0);
    assert_eq!(all(&stream).await, "abcdefg");

    assert_eq!(writer.truncate(places[2]).await.unwrap(), places[2]);
    assert_eq!(text(stream.read(places[1].next())).await.unwrap(), "cdefg");
    assert_eq!(writer.truncate(places[3]).await.unwrap(), places[3]);
    assert_eq!(writer.truncate(places[0]).await.unwrap(), places[3]);
    assert_eq!(text(stream.read(places[2].next())).await.unwrap(), "defg");
    for lost in [places[0], places[1].next()] {
        let error = refusal(text(stream.read(lost)).await);
        let DlogError::Truncated { stream: named, first } = error else { panic!("{error}") };
        assert_eq!((named, first), (stream.path().to_string(), places[3]));
    }

    let (mut slow, zk) = (stream.read(Start::Oldest), namespace.ledgers().zookeeper());
    assert_eq!([next(&mut slow).await.unwrap(), next(&mut slow).await.unwrap()], ["d", "e"]);
    let third = zk.get(node(&stream, "ledgers/logrecs_000000000000000003")).await.unwrap().data;
    let ledger: u64 = str::from_utf8(&third).unwrap().split(';').nth(1).unwrap().parse().unwrap();
    assert_eq!(writer.purge().await.unwrap(), 1);
    writer.roll().await.unwrap();
    assert_eq!(writer.purge_older_than(Duration::ZERO).await.unwrap(), 2);
    assert!(namespace.ledgers().ledger_metadata(ledger).await.is_err());
    assert!(matches!(refusal(next(&mut slow).await), DlogError::Truncated { .. }));
    assert_eq!(writer.append("h").await.unwrap(), Dlsn::new(5, 0, 0));
    assert_eq!(all(&stream).await, "h");
}

#[tokio::test]
async fn a_subscriber_resumes_and_a_replaced_one_cannot_commit() {
    let (namespace, stream) = new_stream().await;
    assert!(matches!(stream.subscribe("x").await, Err(Error::NoSuchLog { .. })));
    let places = fill(&stream, &["abc"]).await;
    let mut old = stream.subscribe("x").await.unwrap();
    assert_eq!(next(&mut old.tail()).await.unwrap(), "a");
    assert!(stream.subscribers().await.unwrap().is_empty());
    old.commit(places[1]).await.unwrap();
    old.commit(places[0]).await.unwrap();
    assert_eq!(stream.subscribers().await.unwrap(), [("x".into(), places[1])].into());

    let (zk, lock) = (namespace.ledgers().zookeeper(), node(&stream, "subscribers/x/readLock"));
    zk.delete(format!("{lock}/{}", zk.children(&lock).await.unwrap().names[0])).await.unwrap();
    let new = stream.subscribe("x").await.unwrap();
    assert!(old.commit(places[2]).await.unwrap_err().is_fenced());
    assert_eq!(next(&mut new.tail()).await.unwrap(), "b");
    assert!(stream.delete_subscriber("x").await.unwrap());
    assert!(!stream.delete_subscriber("x").await.unwrap());
}

#[tokio::test]
async fn a_delete_waits_for_the_writer_and_ends_the_tails() {
    let (namespace, stream) = new_stream().await;
    let (zk, lock) = (namespace.ledgers().zookeeper(), node(&stream, "lock"));
    let writer = stream.writer().await.unwrap();
    writer.append("a").await.unwrap();
    let _subscriber = stream.subscribe("x").await.unwrap();
    let mut tail = stream.tail(Start::Oldest);
    next(&mut tail).await.unwrap();
    assert!(matches!(refusal(stream.delete_until(Duration::ZERO).await), DlogError::Locked { .. }));

    let queued = async |count| {
        let is_so = async || zk.children(&lock).await.unwrap().names.len() == count;
        eventually("the queue has its length", is_so).await;
    };
    let given_up = tokio::spawn(stream.writer().into_future());
    queued(2).await;
    given_up.abort();
    queued(1).await;
    let doomed = stream.clone();
    let deleting = tokio::spawn(async move { doomed.delete().await });
    queued(2).await;
    let waiting = tokio::spawn(stream.writer().deadline(PATIENCE).into_future());
    queued(3).await;
    drop(writer);
    assert!(within("the delete ends", deleting).await.unwrap().unwrap());

    // The writer that was waiting gets a new stream, which the old tail does not mistake for its own.
    assert_eq!(waiting.await.unwrap().unwrap().append("b").await.unwrap(), Dlsn::new(1, 0, 0));
    assert!(matches!(next(&mut tail).await, Err(Error::NoSuchLog { .. })));
    assert!(stream.delete().await.unwrap() && !stream.delete().await.unwrap());
    assert!(zk.children(namespace.path()).await.unwrap().names.is_empty());
}

#[tokio::test]
async fn a_roll_reads_no_more_segments_in_a_long_stream() {
    let server = ZooKeeper::embedded();
    let (cluster, proxy) = (BookKeeper::embedded(&server, 3).await, server.proxy());
    create(&server, &cluster, "/ns").await.unwrap();
    let uri = format!("distributedlog://{}/ns", proxy.connect_string()).parse().unwrap();
    let namespace = Namespace::connect_with(&uri, patient(), session).await.unwrap();
    let (stream, mut costs) = (namespace.stream("s").unwrap(), Vec::new());
    let writer = stream.writer().await.unwrap();
    for _ in 0..70 {
        proxy.clear_frames();
        writer.append("x").await.unwrap();
        writer.roll().await.unwrap();
        let frames = proxy.frames().into_iter().filter(|frame| Match::requests().matches(frame));
        let named =
            frames.map(|frame| frame.body.windows(8).filter(|it| it == b"logrecs_").count());
        costs.push(named.sum::<usize>());
    }
    assert!(costs[2] > 0 && costs[2..].iter().all(|cost| *cost == costs[2]), "{costs:?}");
    // That is more than one transaction takes.
    assert_eq!(writer.purge_older_than(Duration::ZERO).await.unwrap(), 69);
}
