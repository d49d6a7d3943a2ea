//! Every recipe, step by step: its cost, and cancellations, lost replies and outages on the way.

use curator_recipes::guard::Guard;
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{MultiLock, Mutex, RwLock, Semaphore, SemaphoreMutex};
use curator_recipes::retry::NTimes;
use curator_recipes::{ErrorKind, Result};
use futures::FutureExt;
use futures::future::join_all;

use super::mutex::{is_free, lock};
use super::*;

#[derive(Clone, Copy, Debug)]
enum Recipe {
    Mutex,
    Downgrade,
    Semaphore,
    SemaphoreMutex,
    Multi,
    Latch,
}

impl Recipe {
    const ALL: [Self; 6] = [
        Self::Mutex,
        Self::Downgrade,
        Self::Semaphore,
        Self::SemaphoreMutex,
        Self::Multi,
        Self::Latch,
    ];

    /// A guard that keeps a second such call waiting.
    async fn take(self, zk: Curator, path: String) -> Result<Guard> {
        Ok(match self {
            Self::Mutex => Mutex::new(&zk, path)?.lock().await?.into(),
            Self::Downgrade => RwLock::new(&zk, path)?.write().await?.downgrade().await?,
            Self::Semaphore => Semaphore::new(&zk, path, 3)?.acquire(2).await?,
            Self::SemaphoreMutex => SemaphoreMutex::new(&zk, path)?.lock().await?.into(),
            Self::Multi => {
                MultiLock::new(&zk).write(format!("{path}2"))?.mutex(path)?.lock().await?.into()
            }
            Self::Latch => LeaderLatch::new(&zk, path)?.lead().await?.into(),
        })
    }
}

#[tokio::test]
async fn free_locks_cost_the_round_trips_that_the_manual_says() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    for path in ["/lock/locks", "/lock/leases", "/lock2"] {
        zk.ensure_path(path).await.unwrap();
    }
    // A client's first exactly-once write has to make a slot.
    zk.set(PATH, "").once().await.unwrap();
    proxy.delay(Duration::from_millis(20));
    // The write lock is followed by its downgrade.
    for (recipe, expected) in Recipe::ALL.into_iter().zip([1, 1 + 2, 2, 2, 2, 1]) {
        // A heartbeat, the tidying of paths or a slow machine can add a round trip, but not save one.
        eventually(&format!("{recipe:?} takes {expected} round trips"), async || {
            proxy.clear_frames();
            let guard = recipe.take(zk.clone(), PATH.into()).await.unwrap();
            let cost = proxy.round_trips();
            guard.release().await.unwrap();
            zk.sync("/").await.unwrap();
            cost == expected
        })
        .await;
    }
}

/// CURATOR-18, CURATOR-335, CURATOR-462
#[tokio::test]
async fn a_call_that_is_dropped_at_any_step_leaves_nothing() {
    let check = async |recipe: Recipe, is_contended: bool| {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        for step in 0.. {
            let path = format!("{PATH}{step}/x");
            let holder = match is_contended {
                true => Some(recipe.take(other.clone(), path.clone()).await.unwrap()),
                false => None,
            };
            let reply =
                proxy.on(Match::replies().path_contains(format!("{PATH}{step}"))).skip(step).hold();
            // A waiter's last step sets a watch. If no reply is held back, the sync then returns.
            let is_at_rest = async {
                let session = zk.session().id().unwrap().0;
                eventually("it waits", async || !site.server.watches_of(session).await.is_empty())
                    .await;
                zk.sync("/").await.unwrap();
            };
            let has_steps_left = tokio::select! {
                _ = reply.fired() => true,
                guard = recipe.take(zk.clone(), path) => guard.map(|_| false).unwrap(),
                () = is_at_rest, if is_contended => false,
            };
            drop((reply, holder));
            assert_clean(&site).await;
            if !has_steps_left {
                assert!(step >= 3, "{recipe:?}");
                break;
            }
        }
    };
    join_all(
        Recipe::ALL.into_iter().flat_map(|recipe| [check(recipe, false), check(recipe, true)]),
    )
    .await;
}

#[tokio::test]
async fn a_reply_that_is_lost_at_any_step_changes_nothing() {
    let check = async |recipe: Recipe| {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        for step in 0.. {
            let path = format!("{PATH}{step}");
            for parent in [format!("{path}/locks"), format!("{path}/leases"), format!("{path}2")] {
                other.ensure_path(parent).await.unwrap();
            }
            let lost = proxy.on(Match::replies().path_contains(&path)).skip(step).cut();
            let guard = within("it acquires", recipe.take(zk.clone(), path)).await.unwrap();
            for node in guard.nodes() {
                let siblings = other.children(node.parent().unwrap()).await.unwrap().names;
                let is_contender = |name: &&String| name.starts_with("_c_");
                assert!(siblings.iter().filter(is_contender).count() <= guard.nodes().len());
                assert!(guard.is_held() && other.exists(node).await.unwrap().is_some());
            }
            guard.release().await.unwrap();
            assert_clean(&site).await;
            if !lost.has_fired() {
                assert!(step >= 3, "{recipe:?}");
                break;
            }
        }
    };
    join_all(Recipe::ALL.map(check)).await;
}

#[tokio::test]
async fn a_waiter_whose_session_expires_queues_again() {
    let check = async |recipe: Recipe| {
        let site = Site::new().await;
        let (zk, other) = (site.client().await, site.client().await);
        let holder = recipe.take(other.clone(), PATH.into()).await.unwrap();
        let waiter = enqueue(&other, recipe.take(zk.clone(), PATH.into())).await;
        let old = zk.session();
        site.expire(&zk).await;
        eventually("it waits in a new session", async || {
            let last = participants(&other, PATH).await.unwrap().pop().unwrap();
            !zk.session().is_same(&old) && last.stat.ephemeral_owner == zk.session().id()
        })
        .await;
        assert!(!waiter.is_finished());
        drop(holder);
        granted(waiter).await.release().await.unwrap();
        assert_clean(&site).await;
    };
    join_all(Recipe::ALL.map(check)).await;
}

#[tokio::test]
async fn a_waiter_on_a_pinned_view_ends_with_its_session() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let _holder = lock(&other).await.unwrap();
    let waiter = enqueue(&other, lock(&zk.pinned())).await;
    site.expire(&zk).await;
    let ended = within("the wait ends", waiter).await.unwrap();
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::SessionLost);
}

#[tokio::test]
async fn a_waiter_outlasts_the_retry_policy_the_operation_timeout_and_its_session() {
    let site = Site::new().await;
    let (proxy, other) = (site.server.proxy(), site.client().await);
    let builder = Curator::builder(proxy.connect_string()).namespace(&site.namespace);
    let builder = builder.retry_policy(NTimes::never()).operation_timeout(Duration::from_millis(1));
    let zk = builder.session_timeout(Duration::from_secs(4)).connect().await.unwrap();
    let holder = lock(&other).await.unwrap();
    let _create = proxy.on(Match::request(Op::Create)).lose_reply();
    let _watch = proxy.on(Match::request(Op::GetData)).cut();
    let waiter = enqueue(&other, lock(&zk)).await;
    until_watches(&site, 2).await;
    proxy.sever();
    within("the session is given up", zk.session().ended()).await;
    drop(holder);
    proxy.heal();
    drop(granted(waiter).await);
    assert_clean(&site).await;
}

#[tokio::test]
async fn one_deadline_bounds_a_call_during_an_outage() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.ensure_path(PATH).await.unwrap();
    let made = proxy.on(Match::reply(Op::Create)).hold();
    let (mutex, semaphore) =
        (Mutex::new(&zk, PATH).unwrap(), Semaphore::new(&zk, "/s", 1).unwrap());
    let multi = MultiLock::new(&zk).mutex("/a").unwrap().mutex("/b").unwrap();
    assert_eq!(mutex.lock_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    proxy.sever();
    drop(made);
    eventually("the client notices", async || !zk.connection_state().unwrap().is_connected()).await;
    let errors = [
        mutex.lock_until(BRIEFLY).await.unwrap_err(),
        semaphore.acquire_until(1, BRIEFLY).await.unwrap_err(),
        multi.lock_until(BRIEFLY).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains("no ZooKeeper server is connected"), "{error}");
    }
    proxy.heal();
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_release_during_an_outage_is_finished_afterwards() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let (guard, session) = (lock(&zk).await.unwrap(), zk.session());
    proxy.sever();
    assert!(guard.release().now_or_never().is_none());
    assert!(!is_free(&other).await);
    proxy.heal();
    assert_clean(&site).await;
    assert_eq!(session.end_reason(), None);
}

#[tokio::test]
async fn a_listing_that_outlasts_the_lease_grants_nothing() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (hasty_client(&site).await, site.client().await);
    other.ensure_path(PATH).await.unwrap();
    let listing = proxy.on(Match::reply(Op::GetChildren)).hold();
    let mut waiting = Box::pin(lock(&zk));
    tokio::select! {
        _ = listing.fired() => {}
        _ = &mut waiting => panic!("it holds without a listing"),
    }
    // The call takes its lease, and then stands still while the listing arrives and goes stale.
    let session = zk.session();
    drop(session.lease().await);
    assert!(futures::poll!(&mut waiting).is_pending());
    listing.release();
    drop(zk.exists(PATH).await);
    site.expire(&zk).await;
    let rival = lock(&other).await.unwrap();
    within("the client hears", session.ended()).await;

    let waiter = enqueue(&other, waiting).await;
    assert!(!waiter.is_finished());
    let token = rival.fencing_token();
    drop(rival);
    assert!(granted(waiter).await.fencing_token() > token);
}

#[tokio::test]
async fn a_waiter_that_needs_a_new_lease_gets_it_with_its_reads() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (hasty_client(&site).await, site.client().await);
    let holder = lock(&other).await.unwrap();
    let waiter = enqueue(&other, lock(&zk)).await;
    until_watches(&site, 2).await;
    proxy.clear_frames();
    eventually("its last write is old", async || proxy.count(Match::reply(Op::Ping)) >= 2).await;
    assert_eq!(proxy.count(Match::request(Op::Multi)), 0, "a waiter sends no heartbeats");
    let confirmation = proxy.on(Match::reply(Op::Multi)).hold();
    let read = proxy.on(Match::request(Op::Exists)).observe();
    drop(holder);
    tokio::join!(confirmation.fired(), read.fired());
    assert!(!waiter.is_finished());
    confirmation.release();
    drop(granted(waiter).await);
}
