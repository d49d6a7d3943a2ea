//! The blocking facade, on threads that have no runtime.

use std::thread;
use std::time::{Duration, Instant};

use curator_recipes::blocking::{Cache, Curator, LeaderLatch, Mutex};
use curator_recipes::cache::CacheEvent;
use curator_recipes::guard::Lost;
use curator_recipes::{ErrorKind, SessionEnd};
use curator_test::{PATIENCE, Port};

use crate::support::Site;

fn site() -> Site {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(Site::new())
}

fn builder(site: &Site) -> curator_recipes::CuratorBuilder {
    curator_recipes::Curator::builder(site.server.connect_string()).namespace(&site.namespace)
}

fn client(site: &Site) -> Curator {
    builder(site).connect_blocking().unwrap()
}

#[test]
fn basic_operations_block_until_they_are_done() {
    let zk = client(&site());
    zk.ensure_path("/a").unwrap();
    let created = zk.create("/a/b", "1").unwrap();
    assert_eq!(zk.children("/a").unwrap().names, ["b"]);
    zk.set_if("/a/b", "2", created.stat.version).unwrap();
    assert_eq!(zk.set_if("/a/b", "3", 0).unwrap_err().kind(), ErrorKind::BadVersion);
    zk.commit(zk.as_async().transaction().check("/a/b", 1).create("/a/c", "")).unwrap();
    assert_eq!(zk.get("/a/b").unwrap().data, "2");
    zk.delete("/a/c").unwrap();
    assert_eq!(zk.exists("/a/c").unwrap(), None);
    zk.close();
    assert_eq!(zk.get("/a/b").unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn connecting_to_nothing_names_the_server() {
    let port = Port::reserve().unwrap();
    let builder = curator_recipes::Curator::builder(port.address().to_string());
    let error = builder.connection_timeout(Duration::from_secs(1)).connect_blocking().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains(&port.address().to_string()), "{error}");
}

#[test]
fn threads_that_share_a_mutex_lose_no_update() {
    let site = site();
    client(&site).create("/count", "0").unwrap();
    thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                let zk = client(&site);
                let mutex = Mutex::new(&zk, "/lock").unwrap();
                for _ in 0..10 {
                    let guard = mutex.lock_until(PATIENCE).unwrap();
                    let data = zk.get("/count").unwrap().data;
                    let count: u32 = str::from_utf8(&data).unwrap().parse().unwrap();
                    zk.commit(guard.transaction().set("/count", (count + 1).to_string())).unwrap();
                }
            });
        }
    });
    assert_eq!(client(&site).get("/count").unwrap().data, "30");
}

#[test]
fn a_busy_holder_keeps_its_lease() {
    const TIMEOUT: Duration = Duration::from_secs(12);
    let site = site();
    let zk = builder(&site).session_timeout(TIMEOUT).connect_blocking().unwrap();
    let guard = Mutex::new(&zk, "/lock").unwrap().lock().unwrap();
    // Reading the lease's end does no work for the client, so only its own thread can renew it.
    let end = || Instant::now() + guard.time_left().unwrap();
    let first_end = end();
    while end() < first_end + TIMEOUT / 20 {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(guard.is_held());
    assert_eq!(guard.lost_until(Duration::ZERO), None);
}

#[test]
fn dropping_the_last_handle_has_closed_the_session() {
    let site = site();
    let (holder, rival) = (client(&site), client(&site));
    let guard = Mutex::new(&holder, "/lock").unwrap().lock().unwrap();
    let session = holder.as_async().session();
    drop(holder);
    let mutex = Mutex::new(&rival, "/lock").unwrap();
    assert!(guard.is_held() && mutex.try_lock().unwrap().is_none());
    let token = guard.fencing_token();
    drop(guard);
    assert_eq!(session.end_reason(), Some(SessionEnd::Closed));
    assert!(mutex.try_lock().unwrap().unwrap().fencing_token() > token);
}

#[test]
fn a_leader_hands_over_and_hears_of_its_loss() {
    let site = site();
    let (first, second) = (client(&site), client(&site));
    let term = LeaderLatch::new(&first, "/leader").unwrap().id("first").lead().unwrap();
    let latch = LeaderLatch::new(&second, "/leader").unwrap().id("second");
    assert!(latch.try_lead().unwrap().is_none());
    assert_eq!(latch.leader().unwrap().unwrap().data, "first");
    term.release().unwrap();

    let term = latch.lead_until(PATIENCE).unwrap();
    first.delete(term.nodes().next().unwrap()).unwrap();
    assert_eq!(term.lost_until(PATIENCE), Some(Lost::NodeDeleted));
}

#[test]
fn a_cache_follows_the_server_and_its_events_end_with_the_client() {
    let site = site();
    let (zk, writer) = (client(&site), client(&site));
    writer.create("/rate", "5").unwrap();
    let cache = Cache::node(&zk, "/rate").unwrap();
    assert_eq!(cache.get("/rate").unwrap().value(), "5");
    let mut events = cache.subscribe();

    writer.set("/rate", "6").unwrap();
    assert_eq!(cache.sync().unwrap().get("/rate").unwrap().value(), "6");
    let is_change = |event| matches!(event, CacheEvent::Changed { new, .. } if new.value() == "6");
    assert!(events.by_ref().any(is_change));
    zk.close();
    while events.next_until(PATIENCE).unwrap().is_some() {}
}
