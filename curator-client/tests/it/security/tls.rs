use std::fs;
use std::path::Path;

use curator_client::security::{Pem, Tls};
use curator_client::{Acl, ClientBuilder, ErrorKind, Version};
use curator_test::{Authority, Framing, Proxy, ScratchDir, ZooKeeper};

use super::{
    Oblivious, assert_identities_are_counted, by_name, expire, identity, reconnect, refused,
    secured,
};
use crate::support::{builder, path, persistent};

pub(super) fn mutual(authority: &Authority, own: &Path) -> Tls {
    Tls::mutual(Pem::file(authority.file()), Pem::file(own), Pem::file(own)).unwrap()
}

fn user(authority: &Authority, name: &str) -> Tls {
    mutual(authority, &authority.issue(name, &[]))
}

pub(super) fn secure(zk: &ZooKeeper, tls: Tls) -> ClientBuilder {
    builder(by_name(zk.server(0).secure_address())).tls(tls)
}

#[tokio::test]
async fn a_certificate_is_an_identity_for_acls() {
    let super::Secured { zk, authority, .. } = secured().await;
    let client = secure(zk, user(authority, "alice")).connect().await.unwrap();
    assert_identities_are_counted(&client).await;
    let alice = client.session();
    let node = zk.unique_path();
    alice.create(persistent(&node)).await.unwrap();
    // More than fits into the buffers of TLS, in both directions.
    let (node, data) = (path(&node), vec![7; 1_000_000]);
    alice.set_acl(&node, Acl::creator_only(), Version::Any).await.unwrap();
    alice.set(&node, data.clone(), Version::Any).await.unwrap();
    assert!(alice.get(&node).await.unwrap().data == data);

    let bob = secure(zk, user(authority, "bob")).connect().await.unwrap();
    assert_eq!(bob.session().get(&node).await.unwrap_err().kind(), ErrorKind::NoAuth);
}

async fn check_wrong_certificates(zk: &ZooKeeper, authority: &Authority) {
    let stranger = Authority::new("stranger");
    secure(zk, user(authority, "alice")).connect().await.unwrap();

    for other in [&stranger, &Authority::new("trusted")] {
        let distrustful = mutual(other, &authority.issue("alice", &[]));
        refused(secure(zk, distrustful), "server's certificate is not signed by").await;
    }
    // The address is the one that the right name resolves to.
    let by_address = builder(zk.server(0).secure_address().to_string());
    refused(by_address.tls(user(authority, "alice")), r#"not valid for name "127.0.0.1""#).await;

    let anonymous = Tls::new(Pem::file(authority.file())).unwrap();
    refused(secure(zk, anonymous), "demands a client certificate, and none is set").await;
    let expired = mutual(authority, &authority.issue_expired("alice", &[]));
    refused(secure(zk, expired), "certificate expired").await;
    let foreign = mutual(authority, &stranger.issue("alice", &[]));
    refused(secure(zk, foreign), "may not trust the issuer").await;

    refused(builder(by_name(zk.server(0).secure_address())), "expects TLS").await;
    let plain_port = builder(by_name(zk.server(0).address()));
    refused(plain_port.tls(user(authority, "alice")), "does not speak TLS").await;
}

#[tokio::test]
async fn wrong_certificates_and_ports_are_named_in_tls_1_3() {
    let server = secured().await;
    check_wrong_certificates(&server.zk, &server.authority).await;
}

#[tokio::test]
async fn wrong_certificates_and_ports_are_named_in_tls_1_2() {
    let authority = Authority::new("trusted");
    let zk = ZooKeeper::builder().tls(&authority).property("ssl.enabledProtocols", "TLSv1.2");
    check_wrong_certificates(&zk.start().await, &authority).await;
}

#[tokio::test]
async fn an_expired_server_is_refused_and_the_others_are_used() {
    let super::Secured { zk, authority, .. } = secured().await;
    let expired = authority.issue_expired("server", &["localhost"]);
    let stale = ZooKeeper::builder().tls(authority);
    let stale = stale.property("ssl.keyStore.location", expired.display()).start().await;
    let tls = user(authority, "alice");
    refused(secure(&stale, tls.clone()), "the server's certificate expired").await;

    let front = Proxy::start(stale.server(0).secure_address(), Framing::Raw);
    let both = [front.address(), zk.server(0).secure_address()].map(by_name).join(",");
    // The servers are tried in random order.
    while front.accepted() < 3 {
        builder(&both).tls(tls.clone()).connect().await.unwrap().close().await;
    }
}

#[tokio::test]
async fn another_server_name_can_be_expected() {
    let super::Secured { zk, authority, .. } = secured().await;
    let expecting = |name| user(authority, "alice").with_server_name(name);
    let by_address = builder(zk.server(0).secure_address().to_string());
    by_address.tls(expecting("localhost").unwrap()).connect().await.unwrap();
    refused(secure(zk, expecting("zk.test").unwrap()), r#"not valid for name "zk.test""#).await;
    assert_eq!(expecting("zk:2281").unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[tokio::test]
async fn renewed_certificates_are_used_without_a_restart() {
    let super::Secured { zk, authority, .. } = secured().await;
    let dir = ScratchDir::new().unwrap();
    let [chain, key] = ["chain", "key"].map(|name| dir.path().join(name));
    let [first, second] = ["first", "second"].map(|name| authority.issue(name, &[]));
    fs::copy(&first, &chain).and(fs::copy(&first, &key)).unwrap();
    let tls = Tls::mutual(Pem::file(authority.file()), Pem::file(&chain), Pem::file(&key)).unwrap();
    let proxy = Proxy::start(zk.server(0).secure_address(), Framing::Raw);
    let client = builder(by_name(proxy.address())).tls(tls.clone()).connect().await.unwrap();
    let session = client.session().id();
    let reconnects_as = async |name: &str| {
        reconnect(&client, &proxy).await;
        assert_eq!(identity(&client, "x509").await.unwrap(), format!("CN={name}"));
    };

    fs::remove_file(&chain).unwrap();
    reconnects_as("first").await;
    fs::copy(&second, &chain).unwrap();
    reconnects_as("first").await;
    fs::copy(&second, &key).unwrap();
    reconnects_as("second").await;

    let text = |file| Pem::text(fs::read(file).unwrap());
    let third = text(authority.issue("third", &[]));
    tls.replace(&Tls::mutual(text(authority.file()), third.clone(), third).unwrap());
    reconnects_as("third").await;
    assert_eq!(client.session().id(), session);

    expire(&client, &proxy, zk).await;
    assert_eq!(identity(&client, "x509").await.unwrap(), "CN=third");
}

#[tokio::test]
async fn a_driver_without_tls_is_never_run() {
    let tls = user(&Authority::new("any"), "alice");
    let error = builder("localhost").tls(tls).driver(Oblivious).start().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}
