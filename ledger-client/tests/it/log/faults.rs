//! Writers whose bookies fail, or that do not hear of their successor.

use std::time::Duration;

use curator_test::{
    Bookie, Frame, Match, Op, PATIENCE, Proxy, Rule, ZooKeeper, eventually, within,
};
use futures::FutureExt;
use ledger_client::log::{Log, LogError, LogWriter, Position};
use ledger_client::{Curator, Error};

use super::{Site, append, assert_next, assert_records, fill};
use crate::support::{ADD, Rig, SHORT, V3_READ, client_behind_proxy, patient, v2, v3};

/// How long an entry is tried in tests that wait for its ledger to be given up.
const BRIEF: Duration = Duration::from_millis(500);

/// A writer whose session goes through `proxy`, and that hears of no change while the rule lasts.
async fn deaf_writer(log: Log, proxy: &Proxy) -> (LogWriter, Rule) {
    let deaf = proxy.on(Match::reply(Op::WatchEvent)).always().discard();
    let writer = log.writer().await.unwrap();
    // Its task shares this thread, and has yet to read the head after setting its watch.
    proxy.clear_frames();
    let reads = Match::reply(Op::GetData).path_contains("/_log");
    eventually("the writer has read the head", async || proxy.count(reads.clone()) >= 1).await;
    (writer, deaf)
}

#[tokio::test]
async fn a_fence_that_is_no_takeover_only_rolls_the_ledger() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    let mut tail = site.log.tail(..);
    for start in [0, 600, 1200] {
        // Autorecovery does this to an open ledger that has lost a bookie.
        let open = site.log.info().await.unwrap().open_ledger.unwrap();
        let fence = site.bk.open_ledger(open).recover().into_future();
        let (fenced, ()) = tokio::join!(fence, append(&writer, start..start + 500));
        fenced.unwrap();
        append(&writer, start + 500..start + 600).await;
    }
    assert_next(&mut tail, 0..1800).await;
    writer.close().await.unwrap();
    assert_records(site.log.read(..), 0..1800).await;
    assert_eq!(site.listed().await.len(), 4);
}

#[tokio::test]
async fn entries_that_recovery_keeps_are_acknowledged_and_not_sent_again() {
    let rig = Rig::take().await;
    let (site, other) = (Site::on(rig.client().await).await, rig.client().await);
    let writer = site.log.writer().quorum(4, 4, 4).await.unwrap();
    append(&writer, 0..5).await;
    let ledger = site.listed().await[0];

    // Three bookies store the entry. The fourth gets it only after it has been fenced.
    let held = rig.bookie(0).proxy().on(v2(Match::requests(), ADD)).hold();
    let stored = (1..4).map(|n| rig.bookie(n).proxy().on(v2(Match::replies(), ADD)).observe());
    let stored: Vec<_> = stored.collect();
    let appended = append(&writer, 5..10);
    held.fired().await;
    for rule in stored {
        rule.fired().await;
    }
    // One denial would end the ledger, so the fourth must not answer. Recovery asks it because it
    // is the first to confirm the fence. These bytes are the entry's id and the start of the key.
    let of_entry_1 = |frame: &Frame| frame.body.windows(4).any(|at| at == [0x10, 1, 0x1a, 20]);
    let read = v3(Match::requests(), V3_READ).when(of_entry_1);
    let unanswered = rig.bookie(0).proxy().on(read).always().discard();
    let fences = (1..4).map(|n| rig.bookie(n).proxy().on(v3(Match::requests(), V3_READ)).hold());
    let fences: Vec<_> = fences.collect();
    let recovering = tokio::spawn(other.open_ledger(ledger).recover().into_future());
    unanswered.fired().await;
    drop(fences);
    let recovered = recovering.await.unwrap().unwrap();
    assert_eq!(recovered.last_add_confirmed().unwrap().0, 1);
    held.release();

    appended.await;
    append(&writer, 10..15).await;
    writer.close().await.unwrap();
    assert_records(site.log.read(..), 0..15).await;
    assert_eq!(site.listed().await.len(), 2);
}

#[tokio::test]
async fn records_wait_through_an_outage_of_the_bookies() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client_with(patient().operation_timeout(BRIEF)).await).await;
    let writer = site.log.writer().retry_for(2 * PATIENCE).await.unwrap();
    append(&writer, 0..10).await;
    let last = *site.existing().await.last().unwrap();
    // The bookies store what they are sent, and the writer never hears of it. They still answer
    // recovery, which the writer needs if ZooKeeper is too slow for its close.
    let withhold = |bookie: &Bookie| bookie.proxy().on(v2(Match::replies(), ADD)).always().hold();
    let acks: Vec<_> = rig.bookies().iter().map(withhold).collect();
    let appended = append(&writer, 10..600);
    eventually("it rolls", async || site.existing().await.last() != Some(&last)).await;
    drop(acks);
    appended.await;
    writer.close().await.unwrap();
    assert_records(site.log.read(..), 0..600).await;
    site.assert_no_leak().await;
}

#[tokio::test]
async fn a_writer_gives_up_in_the_end_and_says_what_was_not_written() {
    let rig = Rig::take().await;
    let (site, bk) = (Site::on(rig.client().await).await, patient().operation_timeout(BRIEF));
    fill(&site.log, 1).await.close().await.unwrap();
    let writer = site.through(&rig.client_with(bk).await).writer().await.unwrap();
    rig.bookies().iter().for_each(|bookie| bookie.proxy().sever());
    let error = within("the append ends", writer.append("lost")).await.unwrap_err();
    assert!(matches!(writer.ready().now_or_never(), Some(Err(Error::LogWriterStopped { .. }))));
    assert!(!error.is_fenced() && writer.close().await.is_err(), "{error}");

    rig.bookies().iter().for_each(|bookie| bookie.proxy().heal());
    let log = site.through(&rig.client().await);
    assert_eq!(log.recover().await.unwrap(), Position(10));
    assert_records(log.read(..), 0..10).await;
}

#[tokio::test]
async fn a_replaced_writer_that_was_not_told_adds_nothing_and_never_rolls() {
    let site = Site::new().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let (old, _deaf) = deaf_writer(site.through(&far), &proxy).await;
    append(&old, 0..10).await;
    let new = site.log.writer().await.unwrap();

    let error = within("the append ends", old.append("late")).await.unwrap_err();
    assert!(matches!(error, Error::LogWriterStopped { .. }) && error.is_fenced(), "{error}");
    append(&new, 10..20).await;
    new.close().await.unwrap();
    assert_records(site.log.read(..), 0..20).await;
    assert_eq!(site.existing().await.len(), 2);
}

#[tokio::test]
async fn a_writer_that_slept_through_its_fence_does_not_believe_the_bookies() {
    let rig = Rig::take().await;
    let (site, proxy) = (Site::on(rig.client().await).await, ZooKeeper::shared().await.proxy());
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    let far = patient().request_timeout(SHORT).build(&zk, rig.root()).await.unwrap();
    let (old, _deaf) = deaf_writer(site.through(&far), &proxy).await;
    append(&old, 0..10).await;
    let idle = tokio::time::sleep(SHORT + BRIEF);
    let end = site.log.recover().await.unwrap();
    site.log.truncate(end).await.unwrap();
    idle.await;

    // Every add succeeds, as on a bookie that has collected the ledger and then restarted.
    let forget = |bookie: &Bookie| {
        bookie.proxy().on(v2(Match::replies(), ADD)).always().rewrite(|body| body[4..8].fill(0))
    };
    let _forgotten: Vec<_> = rig.bookies().iter().map(forget).collect();
    let error = within("the append ends", old.append("late")).await.unwrap_err();
    assert!(matches!(error.reason(), Error::Log(LogError::TakenOver { .. })), "{error}");
    assert_eq!(site.existing().await, []);
}

#[tokio::test]
async fn a_late_roll_does_not_reach_a_new_log_at_the_same_path() {
    let site = Site::new().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let old = site.through(&far).writer().await.unwrap();
    append(&old, 0..1).await;
    let held = proxy.on(Match::request(Op::Multi).path_contains("_log")).hold();
    let replace = async {
        held.fired().await;
        site.log.delete().await.unwrap();
        // Its head now has the very version that the held request expects.
        let new = site.log.writer().await.unwrap();
        held.release();
        new
    };
    let (rolled, new) = tokio::join!(old.roll(), replace);
    assert!(matches!(rolled, Err(Error::NoSuchLog { .. })), "{rolled:?}");
    append(&new, 0..1).await;
    assert_eq!(site.existing().await.len(), 1);
    site.assert_no_leak().await;
}

#[tokio::test]
async fn appends_go_on_without_zookeeper_and_a_roll_waits_for_it() {
    let site = Site::new().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let writer = site.through(&far).writer().retry_for(PATIENCE).await.unwrap();
    append(&writer, 0..1).await;
    proxy.sever();
    append(&writer, 1..10).await;
    let mut rolled = Box::pin(writer.roll());
    assert!((&mut rolled).now_or_never().is_none());
    let appended = append(&writer, 10..20);
    proxy.heal();
    assert_eq!(within("it rolls", rolled).await.unwrap(), Position(10));
    appended.await;
    assert_eq!(site.log.truncate(Position(20)).await.unwrap(), Position(10));
}
