//! What becomes of a request: order, cancellation, limits, and replies that are lost or broken.

use std::time::Duration;

use curator_client::{
    Bytes, Client, ClientBuilder, ConnectionState, CreateMode, Error, ErrorKind, Lease, Listener,
    NewNode, Outcome, PersistentWatch, Reply, Session, Version, Watch, ZPath, retry,
};
use curator_test::{Framing, Match, Op, Proxy, ZooKeeper};
use futures::future::try_join_all;

use crate::support::{Rig, connect, failure, path, persistent, verdict};

#[tokio::test]
async fn requests_leave_in_the_order_of_the_calls_however_they_are_awaited() {
    let Rig { session, .. } = &Rig::new().await;
    let node = NewNode::new("/", CreateMode::PersistentSequential).unwrap();
    // These are more requests than the client allows in flight at once.
    let replies: Vec<_> = (0..3000).map(|_| session.create(node.clone())).collect();
    for (index, reply) in replies.into_iter().enumerate().rev() {
        assert_eq!(reply.await.unwrap().path, format!("/{index:010}"));
    }
}

#[tokio::test]
async fn requests_made_together_share_a_write() {
    let proxy = Proxy::start(ZooKeeper::shared().await.server(0).address(), Framing::Raw);
    let client = connect(proxy.connect_string()).await;
    // The first read of the proxy is held, so that all which is written can be seen to be in it.
    let first = proxy.on(Match::requests()).hold();
    let replies: Vec<_> = (0..200).map(|_| client.session().exists(&ZPath::root())).collect();
    assert_eq!(first.fired().await.body.len(), 200 * 18);
    first.release();
    try_join_all(replies).await.unwrap();
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_has_an_unknown_outcome_and_is_not_sent_again() {
    let Rig { session, proxy, .. } = &Rig::new().await;
    let _lost = proxy.on(Match::request(Op::Create)).lose_reply();
    let error = failure(session.create(persistent("/a"))).await;
    assert_eq!(verdict(&error), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    assert!(error.to_string().contains("outcome unknown"), "{error}");
    assert!(session.exists(&path("/a")).await.unwrap().is_some());
    assert_eq!(proxy.count(Match::request(Op::Create)), 1);

    let _lost = proxy.on(Match::request(Op::GetData)).lose_reply();
    assert!(!failure(session.get(&path("/a"))).await.may_have_written());
}

#[tokio::test]
async fn a_write_cancelled_while_disconnected_is_never_sent() {
    let rig = Rig::new().await;
    let outage = async {
        drop(rig.session.create(persistent("/dropped")));
        let late = failure(rig.session.create(persistent("/late")).until(Duration::ZERO)).await;
        (late, rig.session.create(persistent("/kept")))
    };
    let (late, kept) = rig.during_outage(outage).await;
    assert_eq!(verdict(&late), (ErrorKind::Timeout, Outcome::NotSent));
    kept.await.unwrap();
    assert_eq!(rig.proxy.count(Match::request(Op::Create)), 1);
}

#[tokio::test]
async fn a_write_that_times_out_after_it_left_may_be_applied() {
    let Rig { session, proxy, .. } = &Rig::new().await;
    let held = proxy.on(Match::request(Op::Create)).hold();
    let reply = session.create(persistent("/a"));
    held.fired().await;
    let error = failure(reply.until(Duration::ZERO)).await;
    assert!(error.kind() == ErrorKind::Timeout && error.may_have_written(), "{error}");
    held.release();
    assert!(session.exists(&path("/a")).await.unwrap().is_some());
}

#[tokio::test]
async fn the_queue_is_bounded_and_cancelled_calls_give_back_their_room_and_memory() {
    let rig = Rig::new().await;
    let data = Bytes::from(vec![0; 1_000_000]);
    let set = || rig.session.set(&ZPath::root(), data.clone(), Version::Any);
    let outage = async {
        let mut queued: Vec<_> = (0..68).map(|_| set()).collect();
        assert_eq!(verdict(&failure(set()).await), (ErrorKind::Overloaded, Outcome::NotSent));
        queued.pop();
        assert_eq!(failure(set().until(Duration::ZERO)).await.kind(), ErrorKind::Timeout);

        drop(queued);
        let own = Bytes::from(vec![0; 1_000_000]);
        drop(rig.session.set(&ZPath::root(), own.clone(), Version::Any));
        drop(set());
        assert!(own.is_unique(), "a cancelled payload is still queued");
    };
    rig.during_outage(outage).await;
    assert_eq!(rig.session.get(&ZPath::root()).await.unwrap().stat.version, 0);
}

#[tokio::test]
async fn the_request_limit_is_exactly_the_servers() {
    let Rig { session, client, proxy, .. } = &Rig::new().await;
    let set = |bytes| move |s: Session| s.set(&ZPath::root(), vec![0; bytes], Version::Any);
    let forever = retry::Forever { pause: Duration::ZERO };
    let error = failure(client.retry().policy(forever).run(set(2 << 20))).await;
    let ErrorKind::TooLarge { size, limit: limit @ 1_048_575 } = error.kind() else {
        panic!("{error}")
    };
    assert!(error.outcome() == Outcome::NotSent && error.to_string().contains("jute.maxbuffer"));

    let most = (2 << 20) - (size - limit);
    set(most)(session.clone()).await.unwrap();
    assert_eq!(failure(set(most + 1)(session.clone())).await.outcome(), Outcome::NotSent);
    assert_eq!(session.get(&ZPath::root()).await.unwrap().data.len(), most);
    assert_eq!(proxy.accepted(), 1);
}

#[tokio::test]
async fn an_oversized_reply_fails_only_its_own_request() {
    let Rig { session, client, proxy, .. } = &Rig::with(|b| b.max_reply_bytes(2000)).await;
    let children = (0..100).map(|index| session.create(persistent(&format!("/{index:01000}"))));
    try_join_all(children).await.unwrap();
    let root = ZPath::root();
    let (list, behind) = (session.children_watched(&root), session.exists(&root));
    let error = failure(list).await;
    assert!(
        matches!(error.kind(), ErrorKind::TooLarge { size: 100_400.., limit: 2000 }),
        "{error}"
    );
    assert!(error.to_string().contains("max_reply_bytes"));
    assert_eq!(behind.await.unwrap().unwrap().num_children, 100);
    assert_eq!(failure(session.check_watches(&root)).await.kind(), ErrorKind::NoWatch);

    failure(client.retry().run(|session| session.children(&root))).await;
    assert_eq!((proxy.accepted(), proxy.count(Match::request(Op::GetChildren))), (1, 2));
}

#[tokio::test]
async fn a_malformed_reply_fails_the_connection_and_the_session_goes_on() {
    let Rig { session, proxy, .. } = &Rig::new().await;
    let next_reply = || proxy.on(Match::reply(Op::GetData));
    let damages: [fn(&mut Vec<u8>); 4] = [
        |body| body[3] ^= 0x40,
        |body| body.truncate(10),
        |body| body.truncate(30),
        |body| body[16..20].copy_from_slice(&i32::MAX.to_be_bytes()),
    ];
    let rewrites = damages.map(|damage| next_reply().rewrite(damage));
    let _negative_length = next_reply().replace_raw(vec![0xff; 20]);
    for _ in 0..=rewrites.len() {
        let error = failure(session.get(&ZPath::root())).await;
        assert_eq!(verdict(&error), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    }
    session.get(&ZPath::root()).await.unwrap();
    assert_eq!(proxy.accepted(), 6);
}

#[tokio::test]
async fn handles_and_futures_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(Client, ClientBuilder, Session, Lease, Error, Reply<()>)>();
    shared::<(Watch, PersistentWatch, Listener<ConnectionState>)>();
    shared::<(retry::RetryLoop, retry::Retries)>();

    let connect_string = ZooKeeper::shared().await.connect_string();
    let work = async move {
        let client = connect(connect_string).await;
        let session = client.session();
        client.retry().run(|s| s.exists(&ZPath::root()).until(Duration::MAX)).await.unwrap();
        let lease = session.lease().await.unwrap();
        client.close().await;
        (lease.lost().await, session.ended().await)
    };
    let (loss, end) = tokio::spawn(work).await.unwrap();
    assert_eq!(loss, curator_client::LeaseLoss::SessionEnded(end));
}
