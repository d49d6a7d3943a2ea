//! TLS and SASL.

#[cfg(feature = "kerberos")]
mod kerberos;
#[cfg(feature = "tls")]
mod pem;
#[cfg(feature = "sasl")]
mod sasl;
#[cfg(all(feature = "tls", feature = "sasl"))]
mod secrets;
#[cfg(feature = "tls")]
mod tls;

use std::net::SocketAddr;

use curator_client::driver::{Driver, Link};
use curator_client::{
    Acl, Client, ClientBuilder, CreateMode, Error, ErrorKind, Identity, NewNode, Op, ZPath,
    async_trait,
};
use curator_test::{Authority, Login, Proxy, ZooKeeper, eventually};
use tokio::sync::OnceCell;

const PASSWORD: &str = "correct horse";

/// There is only one user, since a 3.8 server can mix up users who log in at the same time
/// (ZOOKEEPER-4839).
const USERS: [(&str, &str); 1] = [("alice", PASSWORD)];

/// A server that offers SASL with DIGEST-MD5 on both its plain and its secure port.
struct Secured {
    zk: ZooKeeper,
    #[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "the server reads its files"))]
    authority: Authority,
    _login: Login,
}

async fn secured() -> &'static Secured {
    static SECURED: OnceCell<Secured> = OnceCell::const_new();
    let start = async || {
        let (authority, login) = (Authority::new("trusted"), Login::digest_md5(&USERS));
        let zk = ZooKeeper::builder().tls(&authority).sasl(&login);
        // The default suites of 3.8 have none for TLS 1.3.
        let zk = zk.property("ssl.ciphersuites", "TLS_AES_128_GCM_SHA256");
        let zk = zk.property("ssl.enabledProtocols", "TLSv1.3").start().await;
        Secured { zk, authority, _login: login }
    };
    SECURED.get_or_init(start).await
}

/// The connect string for `address` by the name that certificates and principals have.
#[cfg_attr(not(any(feature = "tls", feature = "kerberos")), expect(dead_code, reason = "no names"))]
fn by_name(address: SocketAddr) -> String {
    format!("localhost:{}", address.port())
}

/// Checks that connecting ends for `cause`, and not by its timeout.
async fn refused(builder: ClientBuilder, cause: &str) -> Error {
    let error = builder.connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Authentication, "{error}");
    assert!(error.to_string().contains(cause), "expected {cause:?} in: {error}");
    error
}

fn private_node() -> NewNode {
    let mut node = NewNode::new("/private-", CreateMode::EphemeralSequential).unwrap();
    node.acl = Acl::creator_only();
    node
}

/// Who the server takes the client for. It asks by way of an ACL, as 3.6 has no `who_am_i`.
async fn identities(client: &Client) -> Vec<Identity> {
    let ask = client.retry().idempotent();
    let node = ask.run(|session| session.create(private_node())).await.unwrap().path;
    let (acl, _) = client.session().get_acl(&node).await.unwrap();
    acl.into_iter().map(|entry| entry.identity).collect()
}

async fn identity(client: &Client, scheme: &str) -> Option<String> {
    let known = identities(client).await.into_iter().find(|known| known.scheme == scheme);
    known.map(|known| known.id.into())
}

/// Checks that the client's bound on a transaction counts all that the server would put into ACLs.
async fn assert_identities_are_counted(client: &Client) {
    const NODES: usize = 18_000;
    let known = identities(client).await;
    let acl: usize = known.iter().map(|known| 12 + known.scheme.len() + known.id.len()).sum();
    let create = Op::Create(private_node());
    let error = client.session().multi(vec![create; NODES]).await.unwrap_err();
    let ErrorKind::TooLarge { size, .. } = error.kind() else { panic!("{error}") };
    assert!(error.to_string().contains("every identity") && size > NODES * acl, "{error}");
}

async fn reconnect(client: &Client, proxy: &Proxy) {
    let before = proxy.accepted();
    proxy.cut();
    eventually("the client reconnects", async || {
        proxy.accepted() > before && client.session().sync(&ZPath::root()).await.is_ok()
    })
    .await;
}

async fn expire(client: &Client, proxy: &Proxy, zk: &ZooKeeper) {
    let old = client.session();
    proxy.sever();
    zk.expire_session(old.id().unwrap().0, &old.password().unwrap()).await;
    proxy.accept();
    eventually("a new session begins", async || {
        client.session().id().is_some_and(|id| Some(id) != old.id())
    })
    .await;
}

/// A driver that was written with no thought of TLS or SASL.
#[derive(Debug)]
struct Oblivious;

#[async_trait]
impl Driver for Oblivious {
    async fn run(&self, link: &Link) {
        link.ended().await;
    }
}
