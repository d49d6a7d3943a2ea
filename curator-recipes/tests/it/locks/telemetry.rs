//! The metrics of guards and elections.

use curator_recipes::leader::{LeaderLatch, LeaderSelector};
use curator_recipes::locks::{MultiLock, Mutex, RwLock, Semaphore};
use curator_test::Counts;

use super::mutex::lock;
use super::*;

fn gauge(counts: &Counts, name: &str) -> Option<f64> {
    counts.get(name).map(f64::from_bits)
}

#[tokio::test]
async fn holders_waiters_and_the_time_waited_are_counted_and_documented() {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let site = Site::new().await;
    let zk = site.client().await;
    let held = |kind| gauge(&counts, &format!("curator_guards_held kind={kind}")).unwrap();
    let waiters = || gauge(&counts, "curator_guard_waiters kind=mutex").unwrap();
    let waits = |how| counts.get(format!("curator_guard_wait_seconds kind=mutex outcome={how}"));

    let (first, mutex) = (lock(&zk).await.unwrap(), Mutex::new(&zk, PATH).unwrap());
    assert!(mutex.try_lock().await.unwrap().is_none());
    mutex.lock_until(BRIEFLY).await.unwrap_err();
    tokio::time::timeout(BRIEFLY, mutex.lock()).await.unwrap_err();
    let second = tokio::spawn(async move { mutex.lock().await });
    eventually("it waits", async || waiters() == 1.0).await;
    assert_eq!((held("mutex"), waits("acquired"), waits("gave_up")), (1.0, Some(1), Some(3)));
    first.release().await.unwrap();
    let second = granted(second).await;
    assert_eq!((held("mutex"), waiters(), waits("acquired")), (1.0, 0.0, Some(2)));
    zk.delete(node_of(&second)).await.unwrap();
    eventually("a lost guard is not counted", async || held("mutex") == 0.0).await;
    drop(second);

    let writing = RwLock::new(&zk, "/rw").unwrap().write().await.unwrap();
    assert_eq!(held("write"), 1.0);
    let guards = (
        writing.downgrade().await.unwrap(),
        Semaphore::new(&zk, "/s", 5).unwrap().acquire(2).await.unwrap(),
        MultiLock::new(&zk).mutex("/a").unwrap().mutex("/b").unwrap().lock().await.unwrap(),
        LeaderLatch::new(&zk, "/latch").unwrap().lead().await.unwrap(),
    );
    let kinds = ["mutex", "write", "read", "semaphore", "multi", "leader"];
    assert_eq!(kinds.map(held), [0.0, 0.0, 1.0, 1.0, 1.0, 1.0]);
    drop(guards);
    assert_eq!(kinds.map(held), [0.0; 6]);

    let manual = include_str!("../../../../docs/metrics.md");
    for word in counts.names().iter().flat_map(|key| key.split([' ', '='])) {
        assert!(word.starts_with('/') || manual.contains(&format!("`{word}`")), "{word}");
    }
}

#[tokio::test]
async fn a_candidate_shows_whether_it_leads() {
    let site = Site::new().await;
    let zk = site.client().await;
    let rival = lock(&zk).await.unwrap();
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let leads = || gauge(&counts, &format!("curator_leader election={}{PATH}", site.namespace));
    let candidacy = LeaderLatch::new(&zk, PATH).unwrap().start();
    until_queued(&zk, PATH, 2).await;
    assert_eq!(leads(), Some(0.0));
    drop(rival);
    let _term = candidacy.elected().await.unwrap();
    assert_eq!(leads(), Some(1.0));
    candidacy.close().await.unwrap();
    assert_eq!(leads(), Some(0.0));
    let selector = LeaderSelector::new(&zk, PATH).unwrap();
    assert_eq!(selector.run_once(async |_| leads()).await.unwrap(), Some(1.0));
    assert_eq!(leads(), Some(0.0));
}
