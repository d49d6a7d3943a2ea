//! The mutex on a sound link: order, cost and names.

use curator_recipes::locks::{ExclusiveGuard, Mutex, NodeKind, participants};
use curator_recipes::{Acl, CreateMode, Curator, ErrorKind, Permissions, Result};
use futures::future::join_all;

use super::*;

pub(crate) fn lock(zk: &Curator) -> impl Future<Output = Result<ExclusiveGuard>> + Send + use<> {
    let mutex = Mutex::new(zk, PATH).unwrap();
    async move { mutex.lock().await }
}

pub(crate) async fn is_free(zk: &Curator) -> bool {
    Mutex::new(zk, PATH).unwrap().try_lock().await.unwrap().is_some()
}

#[tokio::test]
async fn waiters_hold_in_the_order_in_which_they_came_with_rising_tokens() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut holder = lock(&zk).await.unwrap();
    let mut waiters = Vec::new();
    for _ in 0..4 {
        waiters.push(enqueue(&zk, lock(&site.client().await)).await);
    }
    while !waiters.is_empty() {
        assert!(holder.is_held() && waiters.iter().all(|waiter| !waiter.is_finished()));
        let token = holder.fencing_token();
        drop(holder);
        holder = granted(waiters.remove(0)).await;
        assert!(holder.fencing_token() > token);
    }
}

#[tokio::test]
async fn a_try_and_a_deadline_give_up_and_leave_nothing() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mutex = Mutex::new(&zk, PATH).unwrap();
    let guard = mutex.try_lock().await.unwrap().unwrap();
    assert!(mutex.try_lock().await.unwrap().is_none(), "the lock is not re-entrant");
    assert_eq!(zk.children(PATH).await.unwrap().names.len(), 1);
    let error = mutex.lock_until(BRIEFLY).await.unwrap_err();
    assert_eq!((error.kind(), error.path().unwrap().as_str()), (ErrorKind::Timeout, PATH));
    guard.release().await.unwrap();
    assert_clean(&site).await;
}

#[tokio::test]
async fn participants_say_who_holds_and_who_waits() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mutex = Mutex::new(&zk, PATH).unwrap();
    assert_eq!(mutex.participants().await.unwrap(), []);
    let guard = mutex.lock().await.unwrap();
    let named = mutex.clone().data("second");
    let _waiter = enqueue(&zk, async move { named.lock().await }).await;

    let [holder, waiter] = &mutex.participants().await.unwrap()[..] else { panic!("not two") };
    let (process, host) =
        holder.id().split_once('@').map(|(a, b)| (a.to_owned(), b.len())).unwrap();
    assert!(process == std::process::id().to_string() && host > 0);
    assert!(holder.is_holder && guard.nodes().eq([&holder.node]));
    assert_eq!(holder.stat.czxid.0, guard.fencing_token().get());
    assert_eq!((waiter.is_holder, &*waiter.id(), waiter.kind), (false, "second", NodeKind::Mutex));
}

#[tokio::test]
async fn a_free_lock_costs_one_round_trip_and_so_does_its_release() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    zk.ensure_path(PATH).await.unwrap();
    lock(&zk).await.unwrap().release().await.unwrap();
    proxy.delay(Duration::from_millis(20));
    proxy.clear_frames();
    let guard = lock(&zk).await.unwrap();
    assert_eq!(proxy.round_trips(), 1);
    guard.release().await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    let requests = proxy.frames().into_iter().filter(|frame| Match::requests().matches(frame));
    let ops: Vec<_> = requests.map(|frame| frame.op).filter(|op| *op != Op::Ping).collect();
    assert_eq!(ops, [Op::Create, Op::GetChildren, Op::Delete]);
}

#[tokio::test]
async fn a_release_wakes_the_next_waiter_alone() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = lock(&zk).await.unwrap();
    let (mut waiters, mut proxies) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let (client, proxy) = site.proxied_client().await;
        waiters.push(enqueue(&zk, lock(&client)).await);
        proxies.push((client, proxy));
    }
    until_watches(&site, 5).await;
    holder.release().await.unwrap();
    let _next = granted(waiters.remove(0)).await;
    assert_eq!(join_all(proxies.iter().map(events)).await, [1, 0, 0, 0]);
}

#[tokio::test]
async fn a_waiter_does_not_take_its_predecessors_leaving_for_the_lock() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = lock(&zk).await.unwrap();
    let (second, third) = (site.client().await, site.client().await);
    let impatient = enqueue(&zk, lock(&second)).await;
    let patient = enqueue(&zk, lock(&third)).await;
    until_watches(&site, 3).await;
    impatient.abort();
    let (session, node) = (third.session().id().unwrap().0, holder.nodes().next().unwrap().clone());
    eventually("it watches the holder", async || {
        site.server.watches_of(session).await.iter().any(|(_, path)| path.ends_with(node.name()))
    })
    .await;
    assert!(!patient.is_finished());
    drop(holder);
    assert!(granted(patient).await.is_held());
}

/// python-zk/kazoo#329
#[tokio::test]
async fn paths_go_away_with_their_last_contender_and_tokens_still_rise() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mutex = Mutex::new(&zk, "/objects/17/lock").unwrap();
    let first = mutex.lock().await.unwrap().fencing_token();
    eventually("the parents go", async || zk.exists("/objects").await.unwrap().is_none()).await;
    let again = mutex.lock().await.unwrap();
    assert!(again.nodes().all(|node| node.ends_with("lock-0000000000")));
    assert!(again.fencing_token() > first);
}

/// python-zk/kazoo#599
#[tokio::test]
async fn contenders_of_other_libraries_and_recipes_are_waited_for() {
    let site = Site::new().await;
    let zk = site.client().await;
    for name in ["9f2c01__lock__", "9f2c01__rlock__", "_c_1-__WRIT__", "latch-", "x-7205-", "n"] {
        let create = zk.create(format!("{PATH}/{name}")).mode(CreateMode::EphemeralSequential);
        let foreign = create.with_parents().await.unwrap().path;
        assert!(!is_free(&zk).await, "{name} was ignored");
        let waiter = enqueue(&zk, lock(&zk)).await;
        assert_eq!(participants(&zk, PATH).await.unwrap()[0].node, foreign);
        zk.delete(&foreign).await.unwrap();
        granted(waiter).await.release().await.unwrap();
    }
}

#[tokio::test]
async fn data_and_other_locks_below_the_path_are_no_contenders() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/lock/order-").mode(CreateMode::PersistentSequential).with_parents().await.unwrap();
    let _inner = Mutex::new(&zk, "/lock/17").unwrap().lock().await.unwrap();
    let _outer = within("the outer lock is free", lock(&zk)).await.unwrap();
    assert_eq!(participants(&zk, PATH).await.unwrap().len(), 1);
}

/// python-zk/kazoo#730. No test can make 2³¹ nodes, so the proxy asks for the name that the server
/// would have chosen.
#[tokio::test]
async fn an_overflowed_sequence_number_never_makes_a_second_holder() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let holder = lock(&zk).await.unwrap();
    for number in ["2147483647", "-2147483648", "-000000001"] {
        let _rule = proxy.on(Match::request(Op::Create)).rewrite(move |body| {
            let length = u32::from_be_bytes(body[8..12].try_into().unwrap()) as usize;
            body.splice(12 + length..12 + length, number.bytes());
            body[8..12].copy_from_slice(&((length + number.len()) as u32).to_be_bytes());
            *body.last_mut().unwrap() = 1;
        });
        let error = within("the lock is refused", lock(&zk)).await.unwrap_err();
        assert!(error.to_string().contains("used up its sequence numbers"), "{error}");
        assert_eq!(zk.children(PATH).await.unwrap().names.len(), 1);
    }
    // Java would take this node for the first.
    zk.create("/lock/_c_1-lock--2147483648").mode(CreateMode::Ephemeral).await.unwrap();
    holder.release().await.unwrap();
    assert!(!is_free(&zk).await);
}

/// kezhuw/zookeeper-client-rust#22, python-zk/kazoo#175
#[tokio::test]
async fn many_waits_that_time_out_leave_no_watch_and_no_error() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let mut errors = other.background_errors();
    let _holder = lock(&zk).await.unwrap();
    let mutex = Mutex::new(&other, PATH).unwrap();
    let waits = (0..100).map(|wait| mutex.lock_until(Duration::from_millis(wait * 3)));
    for result in join_all(waits).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout);
    }
    until_queued(&zk, PATH, 1).await;
    until_watches(&site, 1).await;
    other.close().await;
    assert!(futures::StreamExt::next(&mut errors).await.is_none());
}

#[tokio::test]
async fn a_refusal_and_a_bad_path_reach_the_caller() {
    let site = Site::new().await;
    let zk = site.client().await;
    assert_eq!(Mutex::new(&zk, "lock").unwrap_err().kind(), ErrorKind::InvalidPath);
    let mut acl = Acl::open();
    acl[0].permissions = Permissions::READ;
    zk.create(PATH).acl(acl).await.unwrap();
    assert_eq!(within("the refusal", lock(&zk)).await.unwrap_err().kind(), ErrorKind::NoAuth);
}

#[tokio::test]
async fn the_clients_default_data_and_compression_apply() {
    let site = Site::new().await;
    let builder = Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let zk = builder.default_data("pod-7").compress_all().connect().await.unwrap();
    let guard = lock(&zk).await.unwrap();
    assert_eq!(line_up(&zk).await, ["*pod-7"]);
    assert!(curator_recipes::locks::revoke(&zk, guard.nodes().next().unwrap()).await.unwrap());
    within("the request arrives", guard.revocation_requested()).await.unwrap();
}
