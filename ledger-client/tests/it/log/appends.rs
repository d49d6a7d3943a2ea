//! An append that was called is written, or the writer fails and says what became of it.

use curator_test::{Match, PATIENCE, ZooKeeper, eventually, pending_until, within};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};
use ledger_client::log::{LogError, Position};
use ledger_client::{Bytes, Curator, Error};

use super::{Site, append, assert_next, assert_records, collect, fill, payloads};
use crate::support::{ADD, Rig, SHORT, client_behind_proxy, client_with, patient, v2};

#[tokio::test]
async fn forty_large_appends_whose_futures_are_dropped_are_all_written() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    (0..40).for_each(|n| drop(writer.append(vec![n; 1 << 20])));
    writer.close().await.unwrap();
    let records = collect(site.log.read(..)).await.unwrap();
    assert!(records.iter().map(|record| record.payload()[0]).eq(0..40));
}

#[tokio::test]
async fn past_the_bound_on_memory_the_writer_stops_unless_the_futures_are_kept() {
    let site = Site::on(client_with(patient().max_backlog_bytes(1000)).await).await;
    let writer = site.log.writer().max_pending_bytes(500).await.unwrap();
    // The writer's task shares this thread, so nothing is acknowledged before the first await.
    try_join_all((0..100).map(|_| writer.append(vec![0; 99]))).await.unwrap();
    (0..100).for_each(|_| drop(writer.append(vec![0; 99])));
    let refused = writer.append("late").now_or_never().unwrap().unwrap_err();
    assert!(matches!(refused.reason(), Error::Backlog { limit: 1000 }), "{refused}");
    assert!(matches!(writer.close().await, Err(Error::Backlog { .. })));
    // Five had room, ten fit the backlog, and the next one passed it.
    assert_eq!(site.log.info().await.unwrap().end, Position(116));
}

#[tokio::test]
async fn a_refused_record_stops_the_writer_unless_its_caller_has_seen_that() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    let oversized = Bytes::from(vec![0; writer.max_record_size() + 1]);
    let appends = ["BEGIN".into(), oversized.clone(), "COMMIT".into()].map(|it| writer.append(it));
    let [begin, refused, commit] = appends;
    assert_eq!(begin.await.unwrap(), Position(0));
    assert!(matches!(refused.await, Err(Error::RecordTooLarge { .. })));
    let error = commit.await.unwrap_err();
    assert!(
        matches!(error, Error::LogWriterStopped { .. }) && !error.may_have_written(),
        "{error}"
    );
    assert!(matches!(writer.close().await, Err(Error::RecordTooLarge { .. })));

    // A flush or a close must not report success either.
    for is_flush in [true, false] {
        let writer = site.log.writer().await.unwrap();
        drop(writer.append(oversized.clone()));
        let ended = if is_flush { writer.flush().await.map(drop) } else { writer.close().await };
        assert!(matches!(ended, Err(Error::RecordTooLarge { .. })), "{ended:?}");
    }

    let writer = site.log.writer().await.unwrap();
    assert!(writer.append(oversized).await.is_err());
    writer.append("ABORT").await.unwrap();
    writer.close().await.unwrap();
    assert_eq!(payloads(site.log.read(..)).await, ["BEGIN", "ABORT"]);
}

#[tokio::test]
async fn with_everything_silent_an_append_ends_in_time_and_says_where_its_record_may_be() {
    let rig = Rig::take().await;
    let (site, proxy) = (Site::on(rig.client().await).await, ZooKeeper::shared().await.proxy());
    // No call to ZooKeeper ends by itself within the test's patience.
    let zk = Curator::builder(proxy.connect_string()).operation_timeout(100 * PATIENCE);
    let zk = zk.connect().await.unwrap();
    let far = patient().operation_timeout(SHORT).build(&zk, rig.root()).await.unwrap();
    let open = site.through(&far).writer().retry_for(SHORT / 4).max_pending_bytes(1);
    let writer = open.await.unwrap();
    append(&writer, 0..1).await;
    proxy.sever();
    let withheld = |bookie: &curator_test::Bookie| {
        bookie.proxy().on(v2(Match::replies(), ADD)).always().hold()
    };
    let withheld: Vec<_> = rig.bookies().iter().map(withheld).collect();

    let sent = writer.append("stored");
    eventually("it is stored", async || withheld.iter().any(|rule| rule.has_fired())).await;
    let waiting = writer.append("never sent");
    let error = within("the append ends", sent).await.unwrap_err();
    assert!(matches!(error, Error::InDoubt { position: Some(Position(1)), .. }), "{error}");
    assert!(error.may_have_written() && error.to_string().contains("may be in the log"));
    let error = waiting.await.unwrap_err();
    assert!(!error.may_have_written() && !error.to_string().contains("unknown"), "{error}");

    drop(withheld);
    assert_eq!(site.log.recover().await.unwrap(), Position(2));
    assert_eq!(payloads(site.log.read(Position(1)..)).await, ["stored"]);
}

#[tokio::test]
async fn without_zookeeper_an_idle_log_takes_appends_rolls_later_and_gives_up_its_close() {
    let (site, proxy) = (Site::new().await, ZooKeeper::shared().await.proxy());
    let zk = Curator::builder(proxy.connect_string()).operation_timeout(SHORT);
    let zk = zk.connection_timeout(PATIENCE).connect().await.unwrap();
    let far = patient().request_timeout(SHORT).build(&zk, site.bk.root()).await.unwrap();
    let log = site.through(&far);
    let writer = log.writer().roll_bytes(2000).await.unwrap();
    append(&writer, 0..1).await;
    let mut tail = log.tail(..);
    assert_next(&mut tail, 0..1).await;
    proxy.sever();
    // Long enough for a bookie to have forgotten a fence, as far as the writer can tell.
    tokio::time::sleep(SHORT + SHORT / 4).await;
    append(&writer, 1..50).await;
    assert_next(&mut tail, 1..50).await;

    let error = within("the close ends", writer.close()).await.unwrap_err();
    assert!(
        matches!(error, Error::Log(LogError::Timeout { .. })) && !error.may_have_written(),
        "{error}"
    );
    proxy.heal();
    within("the close goes on", writer.closed()).await.unwrap();
    assert_records(site.log.read(..), 0..50).await;
}

#[tokio::test]
async fn a_roll_that_had_to_wait_for_zookeeper_follows_when_it_is_back() {
    let site = Site::new().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let writer = site.through(&far).writer().roll_bytes(2000).await.unwrap();
    append(&writer, 0..1).await;
    proxy.sever();
    let is_away = async || far.zookeeper().connection_state().is_some_and(|it| !it.is_connected());
    eventually("the client notices", is_away).await;
    append(&writer, 1..50).await;
    proxy.heal();
    eventually("it rolls", async || site.listed().await.len() == 2).await;
}

#[tokio::test]
async fn a_tail_outlasts_an_outage_of_the_bookies_wherever_it_is() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let writer = fill(&site.log, 2).await;
    append(&writer, 20..30).await;
    let log = site.through(&rig.client().await);
    // One has started, one has to search a closed ledger, and one the open ledger.
    let mut tails = [0, 15, 25].map(|start| (log.tail(Position(start)..), start.max(1)));
    assert_next(&mut tails[0].0, 0..1).await;
    let bookies = rig.bookies();
    let proxies = || bookies.iter().map(|bookie| bookie.proxy());
    let connections = || proxies().map(|proxy| proxy.accepted()).sum::<usize>();
    let enough = connections() + 3 * proxies().count();
    let outage: Vec<_> = proxies().map(|it| it.on(Match::requests()).always().cut()).collect();
    proxies().for_each(|proxy| proxy.cut());
    let read = tails.iter_mut().map(|(tail, start)| assert_next(tail, *start..30));
    let mut read = Box::pin(futures::future::join_all(read));
    let retried = eventually("the client reconnects", async || connections() >= enough);
    pending_until("the reads have failed several times", &mut read, retried).await;
    drop(outage);
    read.await;
}

#[tokio::test]
async fn a_tail_asks_less_and_less_of_the_empty_ledger_after_a_roll_until_it_is_woken() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let writer = site.log.writer().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..1).await;
    writer.roll().await.unwrap();
    let (far, proxy) = client_behind_proxy(rig.root()).await;
    let mut tail = site.through(&far).tail(..);
    assert_next(&mut tail, 0..1).await;
    rig.bookies().iter().for_each(|bookie| bookie.proxy().clear_frames());
    let started = std::time::Instant::now();
    let polled = eventually("the tail polls", async || rig.count(&Match::requests()) >= 8);
    pending_until("the tail has polled eight times", tail.next(), polled).await;
    let polls = rig.count(&Match::requests()) as u64;
    assert!(polls <= 7 + started.elapsed().as_secs(), "{polls} polls");

    // ZooKeeper tells it of the first record, so that it does not have to sit out its pause.
    let woken = proxy.on(Match::reply(curator_test::Op::WatchEvent)).observe();
    append(&writer, 1..2).await;
    within("the tail is told", woken.fired()).await;
    assert_next(&mut tail, 1..2).await;
}
