//! Nothing that the client accepts leaves a record that the server cannot read back, or holds up
//! a heartbeat for long.

use std::time::Duration;

use curator_client::{
    Acl, Auth, CreateMode, Error, ErrorKind, NewNode, Op, Outcome, Permissions, Session, Version,
    ZPath,
};
use curator_test::{Direction, Match, Op as Frame, ZooKeeper, eventually};
use futures::future::{join_all, try_join_all};

use crate::support::{Rig, builder, connect, ephemeral, failure, path, persistent};

#[track_caller]
fn too_large(error: &Error, cause: &str) -> (usize, usize) {
    let ErrorKind::TooLarge { size, limit } = error.kind() else { panic!("{error}") };
    assert!(error.outcome() == Outcome::NotSent && error.to_string().contains(cause), "{error}");
    (size, limit)
}

/// The server has the stock limit, and the longest hash.
#[tokio::test]
async fn a_server_restarts_after_the_largest_records_that_the_client_allows() {
    let sha512 = "-Dzookeeper.DigestAuthenticationProvider.digestAlg=SHA-512";
    let zk = ZooKeeper::builder().jvm_flag(sha512).start().await;
    let client = builder(zk.connect_string()).auth(Auth::digest("billing", "pw"));
    let client = client.connect().await.unwrap();
    let session = client.session();

    let mut item = NewNode::new("/item-", CreateMode::PersistentSequential).unwrap();
    item.acl = Acl::creator_only();
    let put = |count| session.multi(vec![Op::Create(item.clone()); count]);
    // Credentials count from the moment that they are queued.
    let (second, refused) = (session.add_auth(Auth::digest("deploy", "pw")), put(12_000));
    let (size, limit) = too_large(&failure(refused).await, "every identity");
    second.await.unwrap();
    let most = 12_000 * limit / size;
    too_large(&failure(put(most + 1)).await, "every identity");
    put(most).await.unwrap();

    let entry = |bits| Acl::new(Permissions::from_bits_retain(bits), item.acl[0].identity.clone());
    let long_acl = session.set_acl(&ZPath::root(), (0..10_000).map(entry).collect(), Version::Any);
    too_large(&failure(long_acl).await, "every identity");

    let name = format!("/{}-", "n".repeat(1000));
    let claim = NewNode::new(&name, CreateMode::EphemeralSequential).unwrap();
    let claims = join_all((0..2200).map(|_| session.create(claim.clone()))).await;
    let held = claims.iter().take_while(|claim| claim.is_ok()).count();
    assert!(held >= limit / (name.len() + 15), "{held}");
    too_large(claims[held].as_ref().unwrap_err(), "ephemeral nodes");
    client.close().await;

    zk.server(0).restart().await;
    let client = connect(zk.connect_string()).await;
    let root = client.session().exists(&ZPath::root()).await.unwrap().unwrap();
    assert_eq!(root.num_children as usize, most + 1);
}

/// Ten nodes of [`long`] fit in its session.
async fn small_rig() -> Rig<'static> {
    Rig::with(|builder| builder.max_request_bytes(5500)).await
}

fn long(index: usize) -> String {
    format!("/{index:01000}")
}

async fn fill(session: &Session, indexes: std::ops::Range<usize>) {
    try_join_all(indexes.map(|index| session.create(ephemeral(&long(index))))).await.unwrap();
}

#[tokio::test]
async fn ephemeral_paths_are_bounded_however_they_are_made_and_our_deletes_free_them() {
    let Rig { session, proxy, .. } = &small_rig().await;
    let create = |index| Op::Create(ephemeral(&long(index)));
    fill(session, 0..8).await;
    assert_eq!(
        failure(session.multi(vec![create(8), create(0)])).await.kind(),
        ErrorKind::NodeExists
    );
    session.multi(vec![create(8), create(9)]).await.unwrap();
    for index in 0..5 {
        session.delete(&path(&long(index)), Version::Any).await.unwrap();
        session
            .multi(vec![create(index), Op::Delete(path(&long(index)), Version::Any)])
            .await
            .unwrap();
        fill(session, index..index + 1).await;
    }
    assert_eq!(proxy.count(Match::request(Frame::GetEphemerals)), 0);

    let error = failure(session.multi(vec![Op::Create(persistent("/a")), create(10)])).await;
    too_large(&error, "has 10 ephemeral nodes");
    assert_eq!((error.operation(), error.path()), (Some(1), Some(&path(&long(10)))));
    session.create(persistent(&long(10))).await.unwrap();
}

#[tokio::test]
async fn nodes_that_others_deleted_are_counted_again_and_calls_keep_their_order() {
    let Rig { session, other, proxy, .. } = &small_rig().await;
    fill(session, 0..10).await;
    other.delete(&path(&long(0)), Version::Any).await.unwrap();
    let _lost = proxy.on(Match::request(Frame::GetEphemerals)).lose_reply();
    let (created, seen) = (session.create(ephemeral(&long(10))), session.exists(&path(&long(10))));
    assert!(seen.await.unwrap().is_some());
    created.await.unwrap();
    assert_eq!(proxy.count(Match::request(Frame::GetEphemerals)), 2);
}

#[tokio::test]
async fn a_create_in_doubt_counts_until_a_timeout_has_passed() {
    let rig @ Rig { session, proxy, .. } = &small_rig().await;
    fill(session, 0..9).await;
    let _lost = proxy.on(Match::request(Frame::Create)).cut();
    assert!(failure(session.create(ephemeral(&long(9)))).await.may_have_written());
    too_large(&failure(session.create(ephemeral(&long(9)))).await, "has 9 ephemeral nodes");
    rig.shorten_timeout(Duration::from_secs(4)).await;
    eventually("it fits", async || session.create(ephemeral(&long(9))).await.is_ok()).await;
}

#[tokio::test]
async fn a_heartbeat_waits_behind_few_of_5000_requests() {
    for (bytes, most_ahead) in [(0, 300), (500_000, 10)] {
        let rig @ Rig { session, proxy, .. } = &Rig::new().await;
        rig.shorten_timeout(Duration::from_secs(12)).await;
        session.set(&ZPath::root(), vec![0; bytes], Version::Any).await.unwrap();
        session.get(&ZPath::root()).await.unwrap();
        let _lease = session.lease().await.unwrap();
        proxy.clear_frames();
        // The server answers none of the reads, and the proxy sees all that the client sends.
        let _unanswered = proxy.on(Match::requests()).always().discard();
        let _reads: Vec<_> = (0..5000).map(|_| session.get(&ZPath::root())).collect();
        let ahead = || {
            let frames = proxy.frames().into_iter();
            let sent = frames.filter(|frame| frame.direction == Direction::ToServer);
            sent.skip_while(|frame| frame.op != Frame::GetData)
                .position(|frame| frame.op != Frame::GetData)
        };
        eventually("a heartbeat follows", async || ahead().is_some()).await;
        assert!((2..=most_ahead).contains(&ahead().unwrap()), "{:?}", ahead());
    }
}
