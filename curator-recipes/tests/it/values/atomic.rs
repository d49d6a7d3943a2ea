use std::time::Duration;

use curator_recipes::locks::Mutex;
use curator_recipes::values::{AtomicInteger, AtomicLong, AtomicValue, Change, SharedCount};
use curator_recipes::{Acl, Bytes, ErrorKind, Permissions};
use curator_test::{Match, Op, eventually, within};
use futures::FutureExt;
use futures::future::join_all;

use crate::support::{Site, commit_to, on_simulated_time, skip_a_pause};

#[tokio::test]
async fn arithmetic_starts_at_zero_and_wraps() {
    let zk = Site::new().await.client().await;
    let int = AtomicInteger::new(&zk, "/deep/down/int").unwrap();
    assert_eq!(int.get().await.unwrap(), 0);
    assert!(!int.compare_and_set(1, 5).await.unwrap());
    assert!(int.compare_and_set(0, i32::MAX).await.unwrap());
    assert_eq!(int.increment().await.unwrap(), Change { before: i32::MAX, after: i32::MIN });
    assert_eq!(int.subtract(i32::MIN).await.unwrap().after, 0);
    assert_eq!(int.decrement().await.unwrap().after, -1);
    assert!(!int.initialize(9).await.unwrap());
    assert_eq!(zk.get("/deep/down/int").await.unwrap().data, [0xff; 4][..]);

    // A node that was made beforehand is empty.
    zk.ensure_path("/long").await.unwrap();
    let long = AtomicLong::new(&zk, "/long").unwrap();
    assert_eq!(long.add(1 << 40).await.unwrap().after, 1 << 40);
    let as_int = AtomicInteger::new(&zk, "/long").unwrap().increment().await;
    assert_eq!(as_int.unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(long.get().await.unwrap(), 1 << 40);
}

/// The server would delete the container with the count, which would start again at 0.
#[tokio::test]
async fn a_value_stays_in_a_parent_of_a_recipe_and_is_refused_in_a_container() {
    let zk = Site::new().await.client().await;
    let guard = Mutex::new(&zk, "/turns/lock").unwrap().lock().await.unwrap();
    let turns = AtomicLong::new(&zk, "/turns").unwrap();
    turns.increment().await.unwrap();
    guard.release().await.unwrap();
    eventually("the lock goes", async || zk.exists("/turns/lock").await.unwrap().is_none()).await;
    assert_eq!(turns.get().await.unwrap(), 1);

    zk.create("/ids/child").with_container_parents().await.unwrap();
    let ids = AtomicLong::new(&zk, "/ids").unwrap();
    for error in [ids.increment().await.unwrap_err(), ids.set(7).await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("container"), "{error}");
    }
    assert_eq!(zk.get("/ids").await.unwrap().stat.version, 0);

    zk.create("/kept/child").with_parents().await.unwrap();
    zk.set("/kept", "").await.unwrap();
    assert_eq!(AtomicLong::new(&zk, "/kept").unwrap().increment().await.unwrap().after, 1);
}

#[tokio::test]
async fn bytes_are_set_compared_and_updated() {
    let zk = Site::new().await.client().await;
    let value = AtomicValue::new(&zk, "/value").unwrap();
    assert!(value.initialize("a".into()).await.unwrap());
    value.set("b".into()).await.unwrap();
    assert!(!value.compare_and_set("a".into(), "c".into()).await.unwrap());
    let change = value.update(|old| Bytes::from([old, &b"!"[..]].concat())).await.unwrap();
    assert_eq!(change, Change { before: "b".into(), after: "b!".into() });
    assert_eq!(value.try_update(|_| None).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn racing_increments_each_get_a_value_of_their_own() {
    let site = Site::new().await;
    let mut tasks = Vec::new();
    for client in 0..4 {
        let mut counter = AtomicLong::new(&site.client().await, "/counter").unwrap();
        if client % 2 == 0 {
            counter = counter.promoted_to_lock("/lock").unwrap();
        }
        for counter in vec![counter; 20] {
            tasks.push(tokio::spawn(async move { counter.increment().await.unwrap().after }));
        }
    }
    let mut values: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
    values.sort_unstable();
    assert_eq!(values, Vec::from_iter(1..=80));
}

#[tokio::test]
async fn an_update_that_keeps_losing_takes_the_lock() {
    let site = Site::new().await;
    let ((zk, proxy), rival) = (site.proxied_client().await, site.client().await);
    let theirs = AtomicLong::new(&rival, "/counter").unwrap();
    let ours = AtomicLong::new(&zk, "/counter").unwrap().promoted_to_lock("/lock").unwrap();
    let mutex = Mutex::new(&rival, "/lock").unwrap();
    let guard = mutex.lock().await.unwrap();

    let hold_read = || proxy.on(Match::reply(Op::GetData).path_contains("/counter")).hold();
    let mut held = hold_read();
    let update = tokio::spawn(async move { ours.add(100).await });
    for round in 1..=3 {
        held.fired().await;
        theirs.increment().await.unwrap();
        let next = (round < 3).then(hold_read);
        held.release();
        let Some(next) = next else { break };
        held = next;
    }
    let contenders = async || mutex.participants().await.unwrap().len();
    eventually("the update queues", async || contenders().await == 2).await;
    assert_eq!(theirs.get().await.unwrap(), 3);
    drop(guard);
    assert_eq!(update.await.unwrap().unwrap(), Change { before: 3, after: 103 });
    eventually("the lock is released", async || contenders().await == 0).await;
}

/// The node alone cannot tell our increment from a rival's that wrote the same bytes.
#[tokio::test]
async fn an_increment_whose_request_or_reply_is_lost_is_applied_once() {
    for (is_applied, expires) in [(true, false), (true, true), (false, false), (false, true)] {
        let site = Site::new().await;
        let ((zk, proxy), rival) = (site.proxied_client().await, site.client().await);
        let ours = AtomicLong::new(&zk, "/counter").unwrap();
        let theirs = AtomicLong::new(&rival, "/counter").unwrap();
        theirs.set(10).await.unwrap();

        let request = Match::request(Op::Multi).path_contains("/counter");
        let lost = proxy.on(if is_applied { commit_to("/counter") } else { request }).cut();
        proxy.refuse();
        let increment = tokio::spawn(async move { ours.increment().await });
        lost.fired().await;
        if expires {
            site.expire(&zk).await;
        }
        theirs.increment().await.unwrap();
        proxy.accept();
        let change = within("the increment", increment).await.unwrap().unwrap();
        assert_eq!(change.after, if is_applied { 11 } else { 12 });
        assert_eq!(theirs.get().await.unwrap(), 12);
    }
}

#[tokio::test]
async fn an_increment_that_cannot_be_looked_up_has_an_unknown_outcome() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let counter = AtomicLong::new(&zk, "/counter").unwrap();
    counter.set(1).await.unwrap();
    let lost = proxy.on(commit_to("/counter")).cut();
    proxy.refuse();
    let hasty = counter.clone().operation_timeout(Duration::from_millis(500));
    // On a busy machine the time may be up before the write has left.
    let is_in_doubt = async || hasty.increment().await.unwrap_err().may_have_written();
    eventually("a write is in doubt", is_in_doubt).await;
    lost.fired().await;
    proxy.accept();
    assert_eq!(counter.get().await.unwrap(), 2);
}

#[tokio::test]
async fn receipts_go_where_the_acls_allow_and_do_not_stay() {
    let site = Site::new().await;
    let (zk, observer) = (site.client().await, site.client().await);
    zk.create("/app/counter").with_parents().await.unwrap();
    zk.create("/spare").await.unwrap();
    let mut no_create = Acl::open();
    no_create[0].permissions.remove(Permissions::CREATE);
    zk.set_acl("/", no_create).await.unwrap();
    let counter = AtomicLong::new(&zk, "/app/counter").unwrap();
    assert_eq!(counter.increment().await.unwrap().after, 1);
    assert_eq!(counter.receipts_in("/spare").unwrap().increment().await.unwrap().after, 2);
    let count = async |path: &str| observer.children(path).await.unwrap().names.len();
    assert_eq!((count("/app/_receipts").await, count("/spare").await), (1, 1));

    zk.close().await;
    eventually("they are gone", async || (count("/app").await, count("/spare").await) == (1, 0))
        .await;
}

#[tokio::test]
async fn an_increment_takes_two_round_trips_and_a_get_one_also_after_a_pause() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let counter = AtomicLong::new(&zk, "/counter").unwrap();
    counter.increment().await.unwrap();
    proxy.clear_frames();
    for _ in 0..100 {
        counter.increment().await.unwrap();
    }
    let sent = |op| proxy.count(Match::request(op));
    assert_eq!((sent(Op::GetData), sent(Op::Multi)), (100, 100));
    assert_eq!(proxy.count(Match::requests()) - sent(Op::Ping), 200);

    proxy.delay(Duration::from_millis(50));
    skip_a_pause(&zk).await;
    proxy.clear_frames();
    counter.increment().await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    skip_a_pause(&zk).await;
    proxy.clear_frames();
    assert_eq!(counter.get().await.unwrap(), 102);
    assert_eq!(proxy.round_trips(), 1);
}

#[tokio::test]
async fn the_tasks_of_one_process_share_their_writes() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let counter = AtomicLong::new(&zk, "/counter").unwrap();
    let tasks = (1..=64).map(|amount| {
        let counter = counter.clone();
        tokio::spawn(async move {
            let mut changes = Vec::new();
            for _ in 0..10 {
                changes.push(counter.add(amount).await.unwrap());
            }
            assert!(changes.iter().all(|change| change.after - change.before == amount));
            changes
        })
    });
    let mut changes = Vec::from_iter(join_all(tasks).await.into_iter().flat_map(Result::unwrap));
    changes.sort_by_key(|change| change.before);
    assert!(changes.windows(2).all(|pair| pair[0].after == pair[1].before));
    assert_eq!(counter.get().await.unwrap(), 10 * 64 * 65 / 2);
    let writes = proxy.count(Match::request(Op::Multi).path_contains("/counter"));
    assert!(writes <= 20, "{writes}");
}

#[tokio::test]
async fn an_addition_that_is_dropped_harms_no_other_and_is_not_sent_later() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let counter = AtomicLong::new(&zk, "/counter").unwrap();
    let held = proxy.on(commit_to("/counter")).hold();
    let mut kept = std::pin::pin!(counter.add(10));
    tokio::select! {
        biased;
        _ = counter.add(1) => panic!("the reply is held"),
        _ = &mut kept => panic!("the reply is held"),
        _ = held.fired() => {}
    }
    assert!(counter.add(100).now_or_never().is_none());
    held.release();
    assert_eq!(kept.await.unwrap(), Change { before: 1, after: 11 });
    assert_eq!(counter.add(0).await.unwrap().after, 11);
}

/// As when threads share a counter, and each blocks on a runtime of its own.
#[tokio::test]
async fn an_addition_does_not_depend_on_the_runtime_of_an_earlier_one() {
    let zk = Site::new().await.client().await;
    let counter = AtomicLong::new(&zk, "/count").unwrap();
    let idle = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    {
        let _entered = idle.enter();
        assert!(counter.increment().now_or_never().is_none());
    }
    let second = within("the next addition", counter.increment()).await;
    idle.shutdown_background();
    assert_eq!(second.unwrap().after, 1);

    zk.close().await;
    let error = counter.increment().await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::Closed, false));
}

#[tokio::test]
async fn try_calls_give_up_long_before_the_operation_timeout() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let counter = AtomicLong::new(&zk, "/counter").unwrap();
    let limit = SharedCount::start(&zk, "/limit", 1).await.unwrap();
    let seen = limit.get().unwrap();
    proxy.sever();
    eventually("the outage", async || !zk.connection_state().unwrap().is_connected()).await;
    let started = tokio::time::Instant::now();
    let calls = futures::future::join(counter.try_update(|_| Some(1)), limit.try_set(&seen, 2));
    let (updated, set) = on_simulated_time(calls).await;
    assert!(started.elapsed() < Duration::from_secs(30));
    for error in [updated.unwrap_err(), set.unwrap_err()] {
        assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::Timeout, false));
    }
}
