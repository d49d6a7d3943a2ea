//! Creating, appending, closing, reading, listing and deleting.

use std::sync::Arc;

use curator_test::{BookKeeper, ZooKeeper, eventually};
use futures::{StreamExt, TryStreamExt};
use ledger_client::{
    AdvancedWriter, Append, Curator, DigestType, Entries, EntryId, Error, LedgerClient, LedgerId,
    LedgerReader, LedgerState, LedgerWriter, MetadataFormat, Quorum,
};

use crate::support::{
    append, assert_entries, assert_recovers, client, client_with, patient, payload,
};

#[tokio::test]
async fn a_ledger_is_written_closed_read_listed_and_deleted() {
    let bk = client().await;
    let writer = bk.create_ledger().custom_metadata("owner", "billing").await.unwrap();
    append(&writer, 0..300).await.unwrap();
    assert_eq!(writer.last_add_confirmed(), Some(EntryId(299)));
    let closed = writer.close().await.unwrap();
    assert_eq!(
        closed.state(),
        LedgerState::Closed { last_entry: Some(EntryId(299)), length: writer.length() }
    );
    assert_eq!(writer.close().await.unwrap(), closed);
    assert!(matches!(writer.append("late").await, Err(Error::WriterClosed { .. })));

    let reader = bk.open_ledger(writer.id()).await.unwrap();
    assert_eq!(reader.metadata(), closed);
    assert_eq!(closed.quorum(), Quorum::new(3, 2, 2).unwrap());
    assert_eq!(closed.custom_metadata()["owner"], "billing");
    assert!(closed.created().is_some());
    assert_entries(reader.read(..), 0..300).await;
    assert_entries(reader.read(17..123), 17..123).await;
    assert_entries(reader.read(300..), 0..0).await;
    assert_entries(reader.tail(290), 290..300).await;
    assert_eq!(reader.read_entry(299).await.unwrap().ledger_length(), writer.length());
    assert!(matches!(
        reader.read_entry(300).await,
        Err(Error::NoSuchEntry { entry: EntryId(300), .. })
    ));

    let listed = async || bk.list_ledgers().try_collect::<Vec<_>>().await.unwrap();
    assert!(listed().await.contains(&writer.id()));
    bk.delete_ledger(writer.id()).await.unwrap();
    bk.delete_ledger(writer.id()).await.unwrap();
    assert!(!listed().await.contains(&writer.id()));
    assert!(matches!(bk.open_ledger(writer.id()).await, Err(Error::NoSuchLedger { .. })));
    assert!(matches!(bk.open_ledger(u64::MAX).await, Err(Error::NoSuchLedger { .. })));
}

#[tokio::test]
async fn every_digest_format_and_quorum_shape_round_trips() {
    let bk = client().await;
    for (digest, format, (ensemble, write, ack)) in [
        (DigestType::Crc32, MetadataFormat::V2, (1, 1, 1)),
        (DigestType::Crc32c, MetadataFormat::V3, (3, 3, 2)),
        (DigestType::Hmac, MetadataFormat::V2, (4, 3, 1)),
        (DigestType::Dummy, MetadataFormat::V3, (4, 1, 1)),
    ] {
        let create = bk.create_ledger().quorum(ensemble, write, ack).password("secret");
        let writer = create.digest(digest).metadata_format(format).await.unwrap();
        append(&writer, 0..100).await.unwrap();
        let reader = bk.open_ledger(writer.id()).password("secret").recover().await.unwrap();
        assert_eq!((reader.metadata().digest(), reader.metadata().format()), (digest, format));
        assert_entries(reader.read(..), 0..100).await;
    }
}

#[tokio::test]
async fn an_empty_ledger_closes_and_recovers_as_empty() {
    let bk = client().await;
    let closed = bk.create_ledger().await.unwrap().close().await.unwrap();
    assert_eq!(closed.state(), LedgerState::Closed { last_entry: None, length: 0 });
    let open = bk.create_ledger().await.unwrap();
    assert_entries(open.reader().read(..), 0..0).await;
    assert_recovers(&bk, open.id(), 0).await;
}

#[tokio::test]
async fn close_waits_for_appends_that_nobody_awaits() {
    let bk = client_with(patient().max_pending_bytes(4096)).await;
    let writer = bk.create_ledger().await.unwrap();
    for entry in 0..100 {
        writer.ready().await.unwrap();
        drop(writer.append(payload(entry)));
    }
    let waiting = append(&writer, 100..200);
    assert_eq!(writer.close().await.unwrap().last_entry(), Some(EntryId(199)));
    waiting.await.unwrap();
    assert_recovers(&bk, writer.id(), 200).await;
}

#[tokio::test]
async fn a_dropped_writer_finishes_its_appends_and_closes() {
    let bk = client().await;
    let writer = bk.create_ledger().await.unwrap();
    let (id, appends) = (writer.id(), append(&writer, 0..50));
    drop(writer);
    appends.await.unwrap();
    eventually("it closes", async || bk.ledger_metadata(id).await.unwrap().is_closed()).await;
    assert_recovers(&bk, id, 50).await;
}

#[tokio::test]
async fn entries_from_empty_to_the_limit_pass_and_a_larger_one_harms_nothing() {
    let bk = client().await;
    let writer = bk.create_ledger().digest(DigestType::Hmac).quorum(2, 2, 2).await.unwrap();
    let limit = writer.max_entry_size();
    let empty = writer.append("");
    let error = writer.append(vec![1; limit + 1]).await.unwrap_err();
    assert!(matches!(error, Error::EntryTooLarge { .. }) && !error.may_have_written());
    assert!(error.to_string().contains(&limit.to_string()), "{error}");
    let largest = writer.append(vec![7; limit]);
    assert_eq!((empty.await.unwrap(), largest.await.unwrap()), (EntryId(0), EntryId(1)));

    let reader = bk.open_ledger(writer.id()).await.unwrap();
    reader.read_last_add_confirmed().await.unwrap();
    let reader = bk.open_ledger(writer.id()).recover().await.unwrap();
    let entries: Vec<_> =
        reader.read(..).map_ok(|entry| entry.into_payload()).try_collect().await.unwrap();
    assert!(entries == [vec![], vec![7; limit]]);
}

#[tokio::test]
async fn an_open_ledger_is_read_only_as_far_as_it_is_confirmed() {
    let bk = client_with(patient().publish_delay(None)).await;
    let writer = bk.create_ledger().quorum(3, 3, 3).await.unwrap();
    let reader = bk.open_ledger(writer.id()).await.unwrap();
    append(&writer, 0..100).await.unwrap();
    append(&writer, 100..150).await.unwrap();

    assert_entries(reader.read(..), 0..100).await;
    assert_eq!(reader.last_add_confirmed(), Some(EntryId(99)));
    let beyond: Vec<_> = reader.read(90..110).collect().await;
    assert!(matches!(beyond[..], [Err(Error::Unconfirmed { entry: EntryId(100), .. })]));
    assert_entries(reader.read_unconfirmed(90..110), 90..110).await;
    assert_entries(reader.read_unconfirmed(..), 0..150).await;
    let beyond: Vec<_> = reader.read_unconfirmed(149..152).collect().await;
    assert!(matches!(beyond[..], [Ok(_), Err(Error::NoSuchEntry { entry: EntryId(150), .. })]));
    assert_entries(writer.reader().read(..150), 0..150).await;
}

/// BOOKKEEPER-93.
#[tokio::test]
async fn a_reader_without_recovery_disturbs_nothing() {
    let bk = client().await;
    let writer = bk.create_ledger().await.unwrap();
    append(&writer, 0..10).await.unwrap();
    let reader = bk.open_ledger(writer.id()).await.unwrap();
    assert_entries(reader.read_unconfirmed(..), 0..10).await;
    drop(reader);
    assert_eq!(bk.ledger_metadata(writer.id()).await.unwrap(), writer.metadata());
    append(&writer, 10..20).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_ledgers_share_one_client() {
    let bk = client().await;
    let tasks = (0..100).map(|_| {
        let bk = bk.clone();
        tokio::spawn(async move {
            let writer = bk.create_ledger().await.unwrap();
            append(&writer, 0..10).await.unwrap();
            assert_entries(writer.reader().read(..10), 0..10).await;
            writer.close().await.unwrap().id()
        })
    });
    let mut ids = futures::future::try_join_all(tasks).await.unwrap();
    ids.sort();
    ids.dedup();
    assert_eq!(ids.len(), 100);
}

#[tokio::test]
async fn a_session_with_a_namespace_can_be_shared() {
    BookKeeper::shared().await;
    let zk = Curator::builder(ZooKeeper::shared().await.connect_string()).namespace("elsewhere");
    let zk = zk.connect().await.unwrap();
    assert!(matches!(LedgerClient::new(&zk, "/ledgers").await, Err(Error::Unformatted { .. })));
    let bk = LedgerClient::new(&zk.with_namespace("").unwrap(), " ledgers/").await.unwrap();
    assert_eq!(bk.root(), "/ledgers");
    assert_eq!(bk.zookeeper().session().id(), zk.session().id());
    append(&bk.create_ledger().await.unwrap(), 0..1).await.unwrap();
}

#[test]
fn a_writer_whose_runtime_is_gone_fails_at_once() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (writer, pending) = runtime().block_on(async {
        let writer = client().await.create_ledger().await.unwrap();
        let pending = writer.append("in flight");
        (writer, pending)
    });
    runtime().block_on(async {
        let (sent, later) = (pending.await.unwrap_err(), writer.append("later").await.unwrap_err());
        assert!(matches!(sent.reason(), Error::Shutdown) && sent.may_have_written());
        assert!(matches!(later, Error::WriterStopped { .. }) && !later.may_have_written());
        assert!(matches!(writer.close().await, Err(Error::Shutdown)));
    });
}

#[tokio::test]
async fn a_writer_outlives_the_runtime_that_created_it_on_a_client_of_another() {
    let create = client().await.create_ledger().into_future();
    let elsewhere = tokio::task::spawn_blocking(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(create)
    });
    let writer = elsewhere.await.unwrap().unwrap();
    append(&writer, 0..3).await.unwrap();
    assert_eq!(writer.close().await.unwrap().last_entry(), Some(EntryId(2)));
}

#[tokio::test]
async fn handles_are_send_and_sync_and_keep_passwords_to_themselves() {
    fn shareable<T: Send + Sync + 'static>() {}
    fn movable<T: Send + Unpin + 'static>() {}
    shareable::<(LedgerClient, LedgerWriter, AdvancedWriter, LedgerReader, Append, Arc<Error>)>();
    movable::<(Entries, Append)>();

    let bk = client().await;
    let create = bk.create_ledger().password("hunter2");
    let mut shown = format!("{create:?} {:?}", bk.open_ledger(LedgerId(1)).password("hunter2"));
    let writer = create.await.unwrap();
    shown += &format!("{writer:?} {:?} {:?}", writer.metadata(), writer.reader());
    assert!(!shown.contains("hunter2") && !shown.contains("104, 117"), "{shown}");
}
