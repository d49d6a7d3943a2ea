//! What goes on while ZooKeeper or the bookies are away.

use std::time::Duration;

use curator_test::{Bookie, Match, eventually, pending_until, within};
use futures::StreamExt;
use ledger_client::{Curator, EntryId, Error, LedgerClientBuilder};

use crate::support::{Rig, SHORT, append, assert_entries, assert_recovers, patient};

/// Under these settings a writer counts as idle after [`IDLE`].
pub(crate) fn soon_idle() -> LedgerClientBuilder {
    patient().operation_timeout(10 * IDLE)
}

pub(crate) const IDLE: Duration = Duration::from_millis(1500);

#[tokio::test]
async fn writers_and_open_readers_go_on_while_zookeeper_is_away() {
    let rig = Rig::take().await;
    let proxy = curator_test::ZooKeeper::shared().await.proxy();
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    let bk = soon_idle().build(&zk, rig.root()).await.unwrap();
    let wide = bk.create_ledger().quorum(3, 3, 2).await.unwrap();
    let reader = bk.open_ledger(wide.id()).await.unwrap();
    append(&wide, 0..3).await.unwrap();
    let cut = rig.member(&wide.metadata(), 0);
    eventually("it has all", async || cut.entries(wide.id().0).await.len() == 3).await;

    proxy.sever();
    cut.proxy().cut();
    tokio::time::sleep(IDLE).await;
    append(&wide, 3..20).await.unwrap();
    let published = async || reader.read_last_add_confirmed().await.unwrap() == Some(EntryId(19));
    let tail = async { assert_eq!(reader.tail(0).take(20).count().await, 20) };
    within("both read", async { tokio::join!(eventually("it is published", published), tail) })
        .await;
    assert_entries(reader.read(..), 0..20).await;

    proxy.heal();
    wide.close().await.unwrap();
    assert_recovers(&bk, wide.id(), 20).await;
}

#[tokio::test]
async fn an_append_ends_at_its_deadline_when_zookeeper_is_cut_off_and_the_bookies_are_silent() {
    let rig = Rig::take().await;
    let proxy = curator_test::ZooKeeper::shared().await.proxy();
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    // Only the deadline of the call can end the wait.
    let builder = patient().request_timeout(Duration::from_secs(3600)).operation_timeout(SHORT);
    let writer = builder.build(&zk, rig.root()).await.unwrap().create_ledger().await.unwrap();
    proxy.sever();
    let ignore = |bookie: &Bookie| bookie.proxy().on(Match::replies()).always().discard();
    let ignored: Vec<_> = rig.bookies().iter().map(ignore).collect();
    let error = within("the append ends", append(&writer, 0..1)).await.unwrap_err();
    assert!(matches!(error.reason(), Error::Timeout { .. }) && error.may_have_written(), "{error}");
    within("the close ends", writer.close()).await.unwrap_err();

    drop(ignored);
    assert_recovers(&rig.client().await, writer.id(), 1).await;
}

#[tokio::test]
async fn a_tail_outlasts_the_loss_of_every_bookie() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..100).await.unwrap();
    let bookie = rig.member(&writer.close().await.unwrap(), 0);
    let (accepted, cut) = (bookie.proxy().accepted(), bookie.proxy().on(Match::requests()));
    let cut = cut.always().cut();
    let heal = async {
        eventually("it keeps trying", async || bookie.proxy().accepted() > accepted + 4).await;
        drop(cut);
    };
    tokio::join!(assert_entries(writer.reader().tail(0), 0..100), heal);
}

#[tokio::test]
async fn a_tail_of_an_empty_ledger_polls_less_and_less_until_the_writer_wakes_it() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    let (mut tail, started) = (writer.reader().tail(0), std::time::Instant::now());
    let bookie = rig.member(&writer.metadata(), 0);
    let count = || bookie.proxy().count(Match::requests()) as u64;
    let polled = eventually("it has polled often", async || count() >= 9);
    pending_until("the tail", &mut tail.next(), polled).await;
    let polls = count();
    assert!(polls <= 7 + started.elapsed().as_secs(), "{polls} polls");

    let mut changes = bk.zookeeper().watcher(rig.root()).recursive().await.unwrap();
    append(&writer, 0..1).await.unwrap();
    within("the metadata is stored again", changes.next()).await;
    assert_eq!(within("the tail yields", tail.next()).await.unwrap().unwrap().id(), EntryId(0));
}
