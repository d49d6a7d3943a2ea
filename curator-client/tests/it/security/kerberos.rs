use curator_client::security::{Kerberos, Sasl};
use curator_test::{Framing, Kdc, Match, Op, Proxy, ZooKeeper};

use super::{by_name, identity, reconnect, refused};
use crate::support::builder;

#[tokio::test]
async fn kerberos_proves_both_sides() {
    if let Some(address) = Kdc::argument() {
        return as_alice(&Proxy::start(address.parse().unwrap(), Framing::ZooKeeper)).await;
    }
    let kdc = Kdc::start(&["alice", "zookeeper/localhost", "other/localhost"]).await;
    let login = kdc.login("zookeeper/localhost");
    let zk = ZooKeeper::builder().sasl(&login).property("sessionRequireClientSASLAuth", true);
    let zk = zk.start().await;
    refused(builder(zk.connect_string()), "the server demands credentials").await;
    let digest = builder(zk.connect_string()).sasl(Sasl::digest_md5("alice", "password"));
    refused(digest, "does not offer SASL with DIGEST-MD5").await;
    kdc.rerun_as("alice", &zk.connect_string()).await;
}

async fn as_alice(proxy: &Proxy) {
    let with = |kerberos| builder(by_name(proxy.address())).sasl(Sasl::kerberos(kerberos));
    let (default, alice) = (Kerberos::default, Some(format!("alice@{}", Kdc::REALM)));
    let client = with(default()).connect().await.unwrap();
    assert_eq!(identity(&client, "sasl").await, alice);
    reconnect(&client, proxy).await;
    assert_eq!(identity(&client, "sasl").await, alice);
    client.close().await;

    let named = Sasl::kerberos(default().principal("alice").service("zookeeper/localhost"));
    let client = builder(proxy.connect_string()).sasl(named).connect().await.unwrap();
    assert_eq!(identity(&client, "sasl").await, alice);
    client.close().await;

    refused(with(default().principal("bob")), "has no Kerberos credentials").await;
    refused(with(default().service("absent")), "not found in Kerberos database").await;
    refused(with(default().service("other")), "refused the Kerberos ticket").await;
    let _rule = proxy.on(Match::reply(Op::Sasl)).always().rewrite(|reply| {
        *reply.last_mut().unwrap() ^= 1;
    });
    refused(with(default()), "did not prove that it is").await;
}
