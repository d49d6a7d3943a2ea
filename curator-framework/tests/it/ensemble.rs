//! What takes several servers: membership, tracking and read-only mode.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::*;

/// Names one server, and notes what it is asked to resolve.
#[derive(Clone, Debug)]
struct Names {
    seed: ServerAddress,
    asked: Arc<Mutex<Vec<String>>>,
}

#[async_trait]
impl EnsembleProvider for Names {
    async fn servers(&self) -> Result<Vec<ServerAddress>, BoxError> {
        Ok(vec![self.seed.clone()])
    }

    async fn resolve(&self, server: &ServerAddress) -> io::Result<Vec<SocketAddr>> {
        self.asked.lock().push(server.host.clone());
        Ok(vec![([127, 0, 0, 1], server.port).into()])
    }
}

fn lines(config: &Node) -> Vec<String> {
    str::from_utf8(&config.data).unwrap().lines().map(str::to_owned).collect()
}

fn version(config: &Node) -> i64 {
    i64::from_str_radix(lines(config).last().unwrap().strip_prefix("version=").unwrap(), 16)
        .unwrap()
}

/// CURATOR-593, CURATOR-638.
#[tokio::test]
async fn a_tracking_client_follows_a_reconfig_and_keeps_names_and_chroot() {
    let ensemble = ZooKeeper::builder().servers(3).start().await;
    let leader = ensemble.leader().await;
    let builder =
        Curator::builder(leader.connect_string()).connection_timeout(PATIENCE).namespace("app");
    let admin =
        builder.clone().auth(Auth::new("digest", ZooKeeper::SUPER_USER)).connect().await.unwrap();
    admin.create("/inside").await.unwrap();
    let (first, changed) = admin.get_config().watched().await.unwrap();
    let mut members = lines(&first);
    members.pop();
    assert_eq!(members.len(), 3);

    let seed = leader.proxy();
    let provider = Names { seed: seed.connect_string().parse().unwrap(), asked: Arc::default() };
    let tracking =
        CuratorBuilder::with_provider(provider.clone()).chroot(path("/app")).track_ensemble();
    let zk = tracking.connection_timeout(PATIENCE).connect().await.unwrap();

    // One follower leaves, and comes back under a host name.
    let follower = ensemble.follower().await;
    let id = follower.index() as u64 + 1;
    let leave = Reconfig::Incremental { joining: Vec::new(), leaving: vec![id] };
    refused(builder.connect().await.unwrap().reconfig(leave.clone()).await, ErrorKind::NoAuth);
    refused(
        admin.reconfig(leave.clone()).from_version(version(&first) + 1).await,
        ErrorKind::BadVersion,
    );
    let door = leader.proxy();
    let unlucky = Curator::builder(door.connect_string()).connection_timeout(PATIENCE);
    let unlucky = unlucky.auth(Auth::new("digest", ZooKeeper::SUPER_USER)).connect().await.unwrap();
    let reconfigs = || Match::requests().when(|frame| frame.opcode == Some(16));
    let lost = [door.on(reconfigs()).cut(), door.on(reconfigs()).lose_reply()];
    let second = unlucky.reconfig(leave).once().await.unwrap();
    assert!(lost.iter().all(Rule::has_fired));
    assert_eq!(lines(&second).len(), 3);
    assert_eq!(changed.await.unwrap().path, "/zookeeper/config");
    let line = members.iter_mut().find(|line| line.starts_with(&format!("server.{id}="))).unwrap();
    *line = format!("{};localhost:{}", line.split(';').next().unwrap(), follower.address().port());
    let has_joined = async || admin.reconfig(Reconfig::Members(members.clone())).await.is_ok();
    eventually("the follower joins again", has_joined).await;
    let third = admin.get_config().await.unwrap();
    assert!(version(&third) > version(&second) && lines(&third).len() == 4);

    let has_name =
        |frame: &curator_test::Frame| frame.body.windows(11).any(|text| text == b";localhost:");
    eventually("the client reads it", async || {
        seed.count(Match::reply(Frame::GetData).when(has_name)) > 0
    })
    .await;
    zk.sync("/").await.unwrap();
    seed.sever();
    let uses_the_name = async || {
        let session = zk.session();
        assert_eq!(names(&zk, "/").await, ["inside"]);
        if let (Some(id), Some(password)) = (session.id(), session.password()) {
            ensemble.expire_session(id.0, &password).await;
            session.ended().await;
        }
        assert_eq!(names(&zk, "/").await, ["inside"]);
        provider.asked.lock().contains(&"localhost".to_owned())
    };
    eventually("the name is resolved", uses_the_name).await;
    let errors = zk.background_errors();
    zk.close().await;
    assert_eq!(errors.count().await, 0);
}

#[tokio::test]
async fn a_client_tracks_nothing_unless_asked_and_falls_back_on_its_seeds() {
    let site = Site::new().await;
    let reads =
        || site.proxy.count(Match::request(Frame::GetData).path_contains("/zookeeper/config"));
    site.client().await.close().await;
    assert_eq!(reads(), 0);

    // The server seems to publish an address at which nobody listens.
    let unreachable = site.server.proxy();
    unreachable.refuse();
    let member = format!("server.1=127.0.0.1:1:2;{}", unreachable.address());
    let published = site.proxy.on(Match::reply(Frame::GetData)).rewrite(move |reply| {
        let stat = reply.split_off(reply.len() - 68);
        reply.truncate(16);
        reply.extend([&(member.len() as u32).to_be_bytes(), member.as_bytes(), &stat].concat());
    });
    let zk = site.connect(site.builder().track_ensemble()).await;
    published.fired().await;
    site.proxy.cut();
    assert!(is_there(&zk, "/").await);
}

#[tokio::test]
async fn a_read_only_server_serves_reads_and_clean_up_waits_for_a_quorum() {
    let ensemble = ZooKeeper::builder().servers(2).read_only_mode().start().await;
    ensemble.probe().await.create("/a", b"1").await.unwrap();
    ensemble.server(1).kill();
    let proxy = ensemble.server(0).proxy();
    let builder = Curator::builder(proxy.connect_string()).connection_timeout(PATIENCE);
    eventually("the server is read-only", async || {
        ensemble.server(0).role().await == Some(curator_test::Role::ReadOnly)
    })
    .await;
    let zk = builder.allow_read_only().connect().await.unwrap();
    assert_eq!(zk.connection_state(), Some(ConnectionState::ReadOnly));
    assert_eq!(state(&zk, "/a").await.0, "1");
    refused(zk.set("/a", "2").await, ErrorKind::ReadOnly);
    // A server that regains its quorum hangs up on whatever it has not refused yet.
    let unanswered = proxy.on(Match::request(Frame::Multi)).cut();
    let delete = zk.delete("/a").guaranteed().deadline(Deadline::Never).send();
    unanswered.fired().await;
    ensemble.server(1).start().await;
    within("the delete goes through", delete).await.unwrap();
    assert!(!is_there(&zk, "/a").await);
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn tracking_is_refused_with_tls() {
    let (site, authority) = (Site::new().await, curator_test::Authority::new("authority"));
    let tls = security::Tls::new(security::Pem::file(authority.file())).unwrap();
    not_sent(site.builder().tls(tls).track_ensemble().start(), ErrorKind::Unsupported);
}
