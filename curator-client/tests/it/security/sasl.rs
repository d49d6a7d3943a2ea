use curator_client::security::Sasl;
use curator_client::{Acl, Auth, ClientBuilder, ErrorKind, Identity, Permissions, Version};
use curator_test::{Login, Match, Op, ZooKeeper};

use super::{
    Oblivious, PASSWORD, USERS, assert_identities_are_counted, expire, identity, reconnect,
    refused, secured,
};
use crate::support::{builder, connect, path, persistent};

fn alice(connect_string: String, password: &str) -> ClientBuilder {
    builder(connect_string).sasl(Sasl::digest_md5("alice", password))
}

#[tokio::test]
async fn names_and_passwords_can_hold_any_character() {
    // Those that need quoting, that are Latin-1, and that are not.
    let users = [("o\"neil,\\x", "a:b\"c"), ("zoë", "grüß"), ("李", "пароль")];
    let login = Login::digest_md5(&users);
    let zk = ZooKeeper::builder().sasl(&login).start().await;
    for (user, password) in users {
        let client = builder(zk.connect_string()).sasl(Sasl::digest_md5(user, password));
        assert_eq!(identity(&client.connect().await.unwrap(), "sasl").await.unwrap(), user);
    }
}

#[tokio::test]
async fn a_long_name_counts_against_the_size_of_a_transaction() {
    let user = "u".repeat(200);
    let login = Login::digest_md5(&[(&user, PASSWORD)]);
    let zk = ZooKeeper::builder().sasl(&login).start().await;
    let client = builder(zk.connect_string()).sasl(Sasl::digest_md5(user, PASSWORD));
    assert_identities_are_counted(&client.connect().await.unwrap()).await;
}

#[tokio::test]
async fn access_outlasts_reconnects_and_sessions() {
    let zk = &secured().await.zk;
    let (proxy, node) = (zk.proxy(), zk.unique_path());
    let client = alice(proxy.connect_string(), PASSWORD).connect().await.unwrap();
    client.session().create(persistent(&node)).await.unwrap();
    let (node, acl) = (path(&node), Acl::new(Permissions::ALL, Identity::new("sasl", "alice")));
    client.session().set_acl(&node, vec![acl], Version::Any).await.unwrap();
    let stranger = connect(zk.connect_string()).await;
    assert_eq!(stranger.session().get(&node).await.unwrap_err().kind(), ErrorKind::NoAuth);

    // A connection that breaks in mid-authentication is no refusal, and no request overtakes it.
    let lost = proxy.on(Match::request(Op::Sasl)).skip(1).lose_reply();
    proxy.cut();
    lost.fired().await;
    client.session().get(&node).await.unwrap();
    reconnect(&client, &proxy).await;
    client.session().get(&node).await.unwrap();
    expire(&client, &proxy, zk).await;
    client.session().get(&node).await.unwrap();
}

#[tokio::test]
async fn wrong_credentials_are_named() {
    let servers = secured().await.zk.connect_string();
    refused(alice(servers.clone(), "wrong"), r#"user "alice" or its password"#).await;
    // With alice's password, a server of 3.8 would let it in (ZOOKEEPER-4839).
    let unknown = builder(servers).sasl(Sasl::digest_md5("nobody", "another"));
    refused(unknown, r#"user "nobody" or its password"#).await;
}

#[tokio::test]
async fn a_server_that_tolerates_failure_gives_no_anonymous_session() {
    let login = Login::digest_md5(&USERS);
    let zk = ZooKeeper::builder().sasl(&login).property("allowSaslFailedClients", true);
    let zk = zk.start().await;
    refused(alice(zk.connect_string(), "wrong"), "or its password").await;
    assert!(zk.server(0).log().contains("despite SASL authentication failure"));
}

#[tokio::test]
async fn a_server_without_sasl_is_refused() {
    let servers = ZooKeeper::shared().await.connect_string();
    refused(alice(servers, PASSWORD), "does not offer SASL with DIGEST-MD5").await;
}

#[tokio::test]
async fn a_server_with_a_wrong_proof_gets_nothing_more() {
    let proxy = secured().await.zk.proxy();
    let _rule = proxy.on(Match::reply(Op::Sasl)).always().rewrite(|reply| {
        if reply.windows(8).any(|word| word == b"rspauth=") {
            *reply.last_mut().unwrap() ^= 1;
        }
    });
    let client = alice(proxy.connect_string(), PASSWORD).auth(Auth::digest("bob", "other"));
    refused(client, "did not prove that it knows").await;
    assert_eq!(proxy.count(Match::request(Op::Auth)), 0);
}

#[tokio::test]
async fn a_driver_without_sasl_is_never_run() {
    let error = alice("localhost".into(), PASSWORD).driver(Oblivious).start().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}
