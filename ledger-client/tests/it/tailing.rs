//! Following a ledger as it is written.

use curator_test::{BookKeeper, Match, ZooKeeper, eventually, pending_until, within};
use futures::StreamExt;
use ledger_client::{Entries, EntryId, Error};

use crate::support::{Rig, append, assert_entries, client, client_behind_proxy, client_with};
use crate::support::{assert_recovers, patient, payload};

async fn expect(tail: &mut Entries, entries: std::ops::Range<u64>) {
    for id in entries {
        let entry = within("the tail yields", tail.next()).await.expect("more").expect("an entry");
        assert_eq!((entry.id(), entry.into_payload()), (EntryId(id), payload(id)));
    }
}

#[tokio::test]
async fn a_tail_gets_each_entry_of_an_idle_writer_and_ends_at_the_close() {
    let writer = client().await.create_ledger().await.unwrap();
    let reader = client().await.open_ledger(writer.id()).await.unwrap();
    let mut tail = reader.tail(0);
    for entry in 0..7 {
        let (appended, ()) =
            tokio::join!(append(&writer, entry..entry + 1), expect(&mut tail, entry..entry + 1));
        appended.unwrap();
    }
    let future = reader.tail(500);
    append(&writer, 7..1000).await.unwrap();
    writer.close().await.unwrap();
    assert_entries(tail, 7..1000).await;
    assert_entries(future, 500..1000).await;
    assert!(reader.metadata().is_closed());
}

#[tokio::test]
async fn a_tail_shows_nothing_unconfirmed_and_ends_with_a_recovery() {
    let bk = client_with(patient().publish_delay(None)).await;
    let writer = bk.create_ledger().quorum(3, 3, 3).await.unwrap();
    let reader = bk.open_ledger(writer.id()).await.unwrap();
    let mut tail = reader.tail(0);
    append(&writer, 0..100).await.unwrap();
    append(&writer, 100..200).await.unwrap();
    expect(&mut tail, 0..100).await;
    assert!(futures::poll!(tail.next()).is_pending());
    assert_eq!(reader.last_add_confirmed(), Some(EntryId(99)));
    bk.open_ledger(writer.id()).recover().await.unwrap();
    assert_entries(tail, 100..200).await;
}

/// The storage that BookKeeper's own configuration file chooses answers polls with other code.
#[tokio::test]
async fn tailing_and_recovery_work_on_rocksdb_storage() {
    let cluster = BookKeeper::builder()
        .bookies(1)
        .property("ledgerStorageClass", "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage")
        .property("dbStorage_writeCacheMaxSizeMb", 16)
        .property("dbStorage_readAheadCacheMaxSizeMb", 16);
    let cluster = cluster.start(ZooKeeper::shared().await).await;
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let create = || bk.create_ledger().quorum(1, 1, 1);
    let (writer, empty) = (create().await.unwrap(), create().await.unwrap());
    let mut tail = writer.reader().tail(0);
    for entries in [0..1, 1..2, 2..200] {
        let (appended, ()) =
            tokio::join!(append(&writer, entries.clone()), expect(&mut tail, entries));
        appended.unwrap();
    }
    assert_entries(empty.reader().read(..), 0..0).await;
    assert_recovers(&bk, empty.id(), 0).await;
    assert_recovers(&bk, writer.id(), 200).await;
    assert_entries(tail, 0..0).await;
    assert!(writer.append("late").await.unwrap_err().is_fenced());

    // It answers them from memory, which it also clears when a ledger has been idle for long.
    let idle = create().await.unwrap();
    let open = async || bk.open_ledger(idle.id()).await.unwrap();
    let stale = open().await;
    append(&idle, 0..100).await.unwrap();
    let published = async || open().await.read_last_add_confirmed().await.unwrap();
    eventually("the end is published", async || published().await == Some(EntryId(99))).await;
    // The first start may still find the record in the journal.
    for _ in 0..2 {
        cluster.bookies()[0].stop().await;
        cluster.bookies()[0].start().await;
    }
    expect(&mut stale.tail(0), 0..100).await;
}

/// BOOKKEEPER-710.
#[tokio::test]
async fn a_tail_follows_the_writer_to_a_whole_new_ensemble() {
    let rig = Rig::take().await;
    let writer = rig.client().await.create_ledger().quorum(2, 2, 2).await.unwrap();
    let reader = rig.client().await.open_ledger(writer.id()).await.unwrap();
    let (mut tail, stale) =
        (reader.tail(0), rig.client().await.open_ledger(writer.id()).await.unwrap());
    append(&writer, 0..10).await.unwrap();
    expect(&mut tail, 0..10).await;

    let old = writer.metadata();
    [0, 1].into_iter().for_each(|position| rig.member(&old, position).proxy().sever());
    append(&writer, 10..20).await.unwrap();
    expect(&mut tail, 10..20).await;
    // The tail has heard of entry 19 from one bookie. This tells both, as either may answer first.
    append(&writer, 20..21).await.unwrap();
    assert_entries(stale.read(10..20), 10..20).await;
}

#[tokio::test]
async fn an_idle_tail_waits_in_long_polls() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..1).await.unwrap();
    let mut tail = writer.reader().tail(0);
    expect(&mut tail, 0..1).await;
    let bookie = rig.member(&writer.metadata(), 0);
    let proxy = bookie.proxy();
    // A request that stays unanswered while later ones on its connection are answered is a long poll.
    let is_held = async || {
        let requests = proxy.count(Match::requests());
        for _ in 0..10 {
            writer.reader().read_entry(0).await.unwrap();
        }
        let counts = (proxy.count(Match::requests()), proxy.count(Match::replies()));
        counts == (requests + 10, requests + 9)
    };
    pending_until("the tail", &mut tail.next(), eventually("its poll is held", is_held)).await;
    append(&writer, 1..2).await.unwrap();
    expect(&mut tail, 1..2).await;
}

#[tokio::test]
async fn a_tail_learns_of_a_close_during_which_its_session_expired() {
    let writer = client().await.create_ledger().await.unwrap();
    let (bk, proxy) = client_behind_proxy(BookKeeper::shared().await.root()).await;
    let mut tail = bk.open_ledger(writer.id()).await.unwrap().tail(0);
    append(&writer, 0..3).await.unwrap();
    expect(&mut tail, 0..3).await;

    let session = proxy.session().unwrap();
    proxy.sever();
    ZooKeeper::shared().await.expire_session(session.id, &session.password).await;
    append(&writer, 3..6).await.unwrap();
    expect(&mut tail, 3..6).await;
    writer.close().await.unwrap();
    proxy.heal();
    assert_entries(tail, 0..0).await;
}

#[tokio::test]
async fn a_tail_ends_with_an_error_when_its_ledger_is_deleted_and_leaves_no_watch() {
    let bk = client().await;
    let writer = bk.create_ledger().await.unwrap();
    let mut tail = writer.reader().tail(0);
    append(&writer, 0..1).await.unwrap();
    expect(&mut tail, 0..1).await;
    let (zk, session) = (ZooKeeper::shared().await, bk.zookeeper().session().id().unwrap().0);
    let watches = async || {
        zk.watches_of(session).await.iter().filter(|(_, path)| path.contains("/L")).count()
    };
    assert_eq!(watches().await, 1);

    bk.delete_ledger(writer.id()).await.unwrap();
    let rest: Vec<_> = within("the tail ends", tail.collect()).await;
    assert!(matches!(rest[..], [Err(Error::NoSuchLedger { .. })]));
    eventually("the watch is removed", async || watches().await == 0).await;
}
