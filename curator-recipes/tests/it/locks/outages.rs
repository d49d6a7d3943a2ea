//! Calls that promise not to wait, and writes whose replies are lost.

use curator_recipes::cache::Cache;
use curator_recipes::guard::{ExclusiveGuard, FencingToken, Lost, OwnedNode};
use curator_recipes::leader::{LeaderLatch, LeaderSelector};
use curator_recipes::locks::{MultiLock, Mutex, RwLock, Semaphore, SemaphoreMutex};
use curator_recipes::nodes::GroupMember;
use curator_recipes::{Acl, Error, ErrorKind, Permissions, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use super::mutex::{is_free, lock};
use super::*;
use crate::support::commit_to;

#[tokio::test]
async fn every_try_release_and_close_gives_up_in_an_outage() {
    let site = Site::new().await;
    let proxy = site.server.proxy();
    let builder = Curator::builder(proxy.connect_string()).namespace(&site.namespace);
    // Only the brief deadline can end a call while the session lasts.
    let builder = builder.operation_timeout(Duration::from_secs(3600));
    let (zk, closing) =
        (builder.clone().connect().await.unwrap(), builder.connect().await.unwrap());
    let member = GroupMember::join(&zk, "/group", "me", "").await.unwrap();
    let cache = Cache::tree(&zk, "/group").await.unwrap();
    let (guard, session) = (lock(&zk).await.unwrap(), zk.session());
    let latch = LeaderLatch::new(&zk, "/latch").unwrap();
    let leadership = latch.lead().await.unwrap();
    let candidacy = LeaderLatch::new(&zk, "/candidacy").unwrap().start();
    drop(candidacy.elected().await.unwrap());
    let (mutex, rwlock) = (Mutex::new(&zk, "/m").unwrap(), RwLock::new(&zk, "/rw").unwrap());
    let semaphore = Semaphore::new(&zk, "/s", 2).unwrap();
    let semaphore_mutex = SemaphoreMutex::new(&zk, "/sm").unwrap();
    let multi = MultiLock::new(&zk).mutex("/a").unwrap();
    proxy.sever();
    eventually("the client notices", async || !zk.connection_state().unwrap().is_connected()).await;

    fn call<'a, T>(call: impl Future<Output = Result<T>> + Send + 'a) -> BoxFuture<'a, Result<()>> {
        call.map(|result| result.map(drop)).boxed()
    }
    let calls = [
        call(mutex.try_lock()),
        call(rwlock.try_read()),
        call(rwlock.try_write()),
        call(semaphore.try_acquire(1)),
        call(semaphore_mutex.try_lock()),
        call(multi.try_lock()),
        call(latch.try_lead()),
        call(guard.release()),
        call(leadership.release()),
        call(candidacy.close()),
        call(member.leave()),
    ];
    drop(closing.delete("/unfinished").guaranteed().send());
    let all = async { tokio::join!(join_all(calls), cache.close(), closing.close()).0 };
    for (index, result) in within("all give up", all).await.into_iter().enumerate() {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout, "call {index}");
    }
    assert_eq!(session.end_reason(), None);
    proxy.heal();
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_write_that_is_cut_short_by_the_loss_of_its_guard_stays_in_doubt() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let guard = lock(&zk).await.unwrap();
    until_watches(&site, 1).await;
    let create = proxy.on(Match::request(Op::Create).path_contains("/written")).hold();
    let loss = async {
        create.fired().await;
        other.delete(node_of(&guard)).await.unwrap();
    };
    let (nested, flat, ()) = tokio::join!(
        guard.run(zk.create("/written")),
        guard.run_fallible(zk.create("/written-too")),
        loss
    );
    for error in [Error::from(nested.unwrap_err()), flat.unwrap_err()] {
        assert!(error.kind() == ErrorKind::GuardLost && error.may_have_written(), "{error}");
    }
    create.release();
    eventually("it is written", async || other.exists("/written").await.unwrap().is_some()).await;
}

#[tokio::test]
async fn fallible_work_has_one_result() {
    let site = Site::new().await;
    let zk = site.client().await;
    let guard = lock(&zk).await.unwrap();
    assert_eq!(guard.run_fallible(zk.get("/missing")).await.unwrap_err().kind(), ErrorKind::NoNode);
    assert_eq!(guard.run_fallible(async { std::io::Result::Ok(7) }).await.unwrap(), 7);
    zk.delete(node_of(&guard)).await.unwrap();
    let lost = guard.run_fallible(std::future::pending::<std::io::Result<()>>()).await.unwrap_err();
    assert_eq!(lost.downcast::<Lost>().unwrap(), Lost::NodeDeleted);
    let selector = LeaderSelector::new(&zk, "/selector").unwrap();
    let failed = selector.run_once_fallible(async |_| zk.get("/missing").await).await;
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::NoNode);
}

#[tokio::test]
async fn a_guarded_commit_settles_a_lost_reply_or_request_with_or_without_other_permissions() {
    let check = async |(is_confined, is_applied): (bool, bool)| {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        other.ensure_path(PATH).await.unwrap();
        other.create("/data").await.unwrap();
        if is_confined {
            let mut read_only = Acl::open();
            read_only[0].permissions = Permissions::READ;
            other.set_acl("/", read_only).await.unwrap();
        }
        let guard = lock(&zk).await.unwrap();
        let request = Match::request(Op::Multi).path_contains("/data");
        let lost = proxy.on(if is_applied { commit_to("/data") } else { request }).cut();
        guard.transaction().set("/data", "once").commit().await.unwrap();
        assert!(lost.has_fired() && guard.is_held());
        let written = other.get("/data").await.unwrap();
        assert_eq!((&written.data[..], written.stat.version), (&b"once"[..], 1));
        assert!(participants(&other, PATH).await.unwrap()[0].id().contains('@'));
    };
    join_all([(false, false), (false, true), (true, false), (true, true)].map(check)).await;
}

/// A paused server passes a request on long after the client has moved to another.
#[tokio::test]
async fn a_late_copy_of_a_lock_node_is_removed() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.ensure_path(PATH).await.unwrap();
    let stalled = proxy.on(Match::request(Op::Create)).cut();
    lock(&zk).await.unwrap().release().await.unwrap();
    // The copy is sent in the same session, under the name that the first request asked for.
    let name = stalled.fired().await.path().unwrap().replace(&site.namespace, "");
    let late = curator_recipes::CreateMode::EphemeralSequential;
    let late = zk.create(name).mode(late).await.unwrap().path;
    eventually("the copy is removed", async || other.exists(&late).await.unwrap().is_none()).await;
    assert!(is_free(&other).await && zk.session().end_reason().is_none());
}

#[tokio::test]
async fn a_recipe_of_ones_own_guards_several_nodes_and_has_a_token() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let node = async |zk| OwnedNode::create(zk, &ZPath::new("/own/n-").unwrap(), "").await.unwrap();
    let lease = async || zk.session().lease().await.unwrap();
    for strangers in [vec![], vec![node(&zk).await, node(&other).await]] {
        let refused = Guard::of_all(strangers, lease().await).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
    }
    let nodes = vec![node(&zk).await, node(&zk).await];
    let (token, second) = (FencingToken::of(&nodes[0]), nodes[1].path().clone());
    let guard = ExclusiveGuard::new(Guard::of_all(nodes, lease().await).unwrap());
    assert_eq!(guard.fencing_token(), token);
    other.delete(second).await.unwrap();
    assert_eq!(within("the holder is told", guard.lost()).await, Lost::NodeDeleted);
    drop(guard);
    assert_clean(&site).await;
}
