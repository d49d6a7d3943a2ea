use std::time::{Duration, Instant};

use curator_test::{
    Direction, Error, Framing, Match, Op, Port, Probe, Proxy, ZooKeeper, eventually, pending_until,
};
use tokio::net::TcpStream;

struct Setup {
    proxy: Proxy,
    client: Probe,
    direct: Probe,
    path: String,
}

async fn setup() -> Setup {
    let zk = ZooKeeper::shared().await;
    let proxy = zk.proxy();
    let client = Probe::connect(proxy.address()).await.unwrap();
    Setup { proxy, client, direct: zk.probe().await, path: zk.unique_path() }
}

async fn exists(probe: &mut Probe, path: &str) -> bool {
    probe.data(path).await.unwrap().is_some()
}

/// Checks that `call` still waits after the proxy has received one of `frames` and dealt with it.
///
/// The proxy has one thread, and passes a frame on in the same turn in which it records the frame.
/// That turn is over once the proxy has accepted a later connection.
async fn assert_held_up(call: impl IntoFuture, proxy: &Proxy, frames: Match) {
    let dealt_with = async {
        eventually("the frame arrives", async || proxy.count(frames.clone()) > 0).await;
        let before = proxy.accepted();
        let _later = TcpStream::connect(proxy.address()).await.unwrap();
        eventually("the proxy goes on", async || proxy.accepted() > before).await;
    };
    pending_until("the proxy has dealt with the frame", call, dealt_with).await;
}

#[tokio::test]
async fn a_create_commits_and_its_reply_is_lost() {
    let Setup { proxy, mut client, mut direct, path } = setup().await;
    let rule = proxy.on(Match::request(Op::Create).path_contains("/child")).lose_reply();
    client.create(&path, b"").await.unwrap();
    assert!(!rule.has_fired());

    let child = format!("{path}/child");
    assert!(matches!(client.create(&child, b"").await, Err(Error::Io { .. })));
    let reply = rule.fired().await;
    assert_eq!((reply.op, reply.path(), reply.error), (Op::Create, Some(&*child), Some(0)));
    assert!(exists(&mut direct, &child).await);

    let mut again = Probe::attach(proxy.address(), &proxy.session().unwrap()).await.unwrap();
    assert_eq!(again.credentials(), client.credentials());
    again.create(&format!("{child}2"), b"").await.unwrap();
}

#[tokio::test]
async fn a_dropped_request_never_reaches_the_server() {
    let Setup { proxy, mut client, mut direct, path } = setup().await;
    let discard = proxy.on(Match::request(Op::Create)).discard();
    let cut = proxy.on(Match::request(Op::Create)).cut();
    pending_until("it is discarded", client.create(&path, b""), discard.fired()).await;
    assert!(!exists(&mut client, &path).await);

    assert!(client.create(&path, b"").await.is_err());
    cut.fired().await;
    assert!(!exists(&mut direct, &path).await);
}

#[tokio::test]
async fn held_frames_go_on_when_released() {
    let Setup { proxy, mut client, mut direct, path } = setup().await;
    let request = proxy.on(Match::request(Op::Create)).hold();
    let reply = proxy.on(Match::reply(Op::Create)).hold();
    let created = path.clone();
    let mut call = tokio::spawn(async move { client.create(&created, b"").await });

    request.fired().await;
    assert_held_up(reply.fired(), &proxy, Match::request(Op::Create)).await;
    assert!(!exists(&mut direct, &path).await);
    request.release();
    reply.fired().await;
    assert!(exists(&mut direct, &path).await);
    assert_held_up(&mut call, &proxy, Match::reply(Op::Create)).await;
    reply.release();
    call.await.unwrap().unwrap();
}

#[tokio::test]
async fn replies_and_handshakes_can_be_rewritten() {
    let Setup { proxy, mut client, path, .. } = setup().await;
    client.create(&path, b"a").await.unwrap();
    let rule = proxy.on(Match::reply(Op::GetData)).skip(1).always().rewrite(|body| body[20] = b'b');
    for expected in [b"a", b"b", b"b"] {
        assert_eq!(client.data(&path).await.unwrap().unwrap(), expected);
    }
    drop(rule);
    assert_eq!(client.data(&path).await.unwrap().unwrap(), b"a");

    let _huge = proxy.on(Match::reply(Op::GetData)).replace_raw(i32::MAX.to_be_bytes().to_vec());
    assert!(client.data(&path).await.unwrap_err().to_string().contains("2147483647 bytes"));

    let _no_timeout = proxy.on(Match::reply(Op::Connect)).rewrite(|body| body[4..8].fill(0));
    assert!(matches!(Probe::connect(proxy.address()).await, Err(Error::SessionExpired)));
}

#[tokio::test]
async fn silence_stalls_a_link_until_it_heals() {
    let Setup { proxy, mut client, mut direct, path } = setup().await;
    proxy.silence();
    assert_held_up(client.create(&path, b""), &proxy, Match::request(Op::Create)).await;
    assert!(!exists(&mut direct, &path).await);
    // This handshake would take the session from `client` if it ever arrived.
    let attach = Probe::attach(proxy.address(), client.credentials());
    let accepted = eventually("it is accepted", async || proxy.accepted() == 3);
    pending_until("the proxy has the connection", attach, accepted).await;
    eventually("it is given up", async || proxy.open() == 1).await;
    let patient = tokio::spawn(Probe::connect(proxy.address()));
    eventually("it connects", async || proxy.open() == 2).await;
    proxy.heal();
    patient.await.unwrap().unwrap();
    assert!(exists(&mut client, &path).await);

    proxy.silence_only(Direction::ToClient);
    assert_held_up(client.delete(&path), &proxy, Match::reply(Op::Delete)).await;
    assert!(!exists(&mut direct, &path).await);
    let session = client.credentials();
    ZooKeeper::shared().await.expire_session(session.id, &session.password).await;
    // The server has closed the connection, but the client must not hear of that yet.
    assert_held_up(client.sync(), &proxy, Match::request(Op::Sync)).await;
    proxy.heal();
    assert!(client.sync().await.is_err());
}

#[tokio::test]
async fn connections_are_cut_refused_and_retargeted() {
    let Setup { proxy, mut client, .. } = setup().await;
    let address = proxy.address();
    proxy.refuse();
    client.sync().await.unwrap();
    assert!(Probe::connect(address).await.is_err());
    proxy.cut();
    assert!(client.sync().await.is_err());
    eventually("all is closed", async || proxy.open() == 0).await;

    proxy.accept();
    let second = ZooKeeper::shared().await.proxy();
    proxy.retarget(second.address());
    let mut client = Probe::connect(address).await.unwrap();
    assert_eq!((proxy.accepted(), second.accepted()), (2, 1));

    let nobody = Port::reserve().unwrap();
    proxy.retarget(nobody.address());
    assert!(Probe::connect(address).await.is_err());
    client.sync().await.unwrap();
    drop(proxy);
    assert!(client.sync().await.is_err());
}

#[tokio::test]
async fn connections_take_turns_among_targets() {
    let zk = ZooKeeper::shared().await;
    let (front, targets) = (zk.proxy(), [zk.proxy(), zk.proxy()]);
    front.take_turns(targets.iter().map(Proxy::address));
    for turn in [0, 1, 0] {
        Probe::connect(front.address()).await.unwrap();
        assert_eq!(front.target(), targets[turn].address());
    }
    assert_eq!(targets.map(|target| target.accepted()), [2, 1]);
}

#[tokio::test]
async fn one_direction_delivers_while_the_other_stays_silent() {
    let Setup { proxy, mut client, mut direct, path } = setup().await;
    proxy.silence_only(Direction::ToClient);
    let (created, ()) = tokio::join!(client.create(&path, b""), async {
        eventually("the create arrives", async || exists(&mut direct, &path).await).await;
        proxy.silence_only(Direction::ToServer);
        proxy.unsilence(Direction::ToClient);
    });
    created.unwrap();
    let passed = proxy.on(Match::request(Op::Sync)).observe();
    assert_held_up(client.sync(), &proxy, Match::request(Op::Sync)).await;
    assert!(!passed.has_fired());
}

#[tokio::test]
async fn frames_are_delayed_and_recorded_in_order() {
    let Setup { proxy, mut client, path, .. } = setup().await;
    proxy.clear_frames();
    let delay = Duration::from_millis(100);
    proxy.delay(delay);
    let start = Instant::now();
    client.create(&path, b"").await.unwrap();
    assert!(start.elapsed() >= 2 * delay);
    proxy.heal();
    client.children(&path).await.unwrap();

    let frames = proxy.frames();
    let seen: Vec<_> = frames.iter().map(|f| (f.direction, f.op, f.xid.unwrap())).collect();
    let expected = [
        (Direction::ToServer, Op::Create, 1),
        (Direction::ToClient, Op::Create, 1),
        (Direction::ToServer, Op::GetChildren, 2),
        (Direction::ToClient, Op::GetChildren, 2),
    ];
    assert_eq!(seen, expected);
    assert!(frames.iter().all(|frame| frame.path() == Some(&path)));
    assert_eq!(proxy.round_trips(), 2);
}

#[tokio::test]
async fn opaque_framings_carry_large_frames_and_lose_replies() {
    let zk = ZooKeeper::shared().await;
    for framing in [Framing::LengthPrefixed, Framing::Raw] {
        let (proxy, path) = (Proxy::start(zk.server(0).address(), framing), zk.unique_path());
        let mut client = Probe::connect(proxy.address()).await.unwrap();
        let data: Vec<_> = (0..=250).cycle().take(500_000).collect();
        client.create(&path, &data).await.unwrap();
        assert_eq!(client.data(&path).await.unwrap().unwrap(), data);

        let _rule = proxy.on(Match::requests()).lose_reply();
        assert!(client.delete(&path).await.is_err());
        assert!(!exists(&mut zk.probe().await, &path).await);
    }
}
