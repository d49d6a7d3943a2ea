//! Service discovery, groups and TTL nodes, shared with Java Curator.

use std::time::Duration;

use curator_recipes::discovery::{Payload, ServiceDiscovery, ServiceInstance, ServiceType};
use curator_recipes::nodes::{GroupMember, TtlNode};
use curator_recipes::{Curator, Result};
use curator_test::{PATIENCE, ZooKeeper, eventually};
use serde_json::{Value, json};
use tests::JavaPeer;

const SPEC: &str = "{scheme}://{address}:{ ssl-port }/{name}/{id}?{[}{port},{service-type}{]}\
                    {registration-time-utc}{unknown}";

async fn start() -> Result<(Curator, ServiceDiscovery, JavaPeer)> {
    let server = ZooKeeper::shared().await;
    let (servers, namespace) = (server.connect_string(), server.unique_path());
    let java = JavaPeer::start("DiscoveryPeer", &[&servers, &namespace[1..]]).await;
    let zk = Curator::builder(servers).namespace(namespace).connect().await?;
    // Java's create fails if the server reaps a container while it is making the parents.
    zk.create("/services/billing").with_parents().await?;
    Ok((zk.clone(), ServiceDiscovery::new(&zk, "/services")?, java))
}

/// The instance that the peer registers under this id.
fn instance(name: &str, id: &str, payload: Option<Payload>) -> ServiceInstance {
    ServiceInstance {
        id: id.into(),
        ssl_port: Some(443),
        payload,
        registration_time_utc: 1_700_000_000_000,
        uri_spec: SPEC.parse().ok(),
        ..ServiceInstance::new(name, "host", 80)
    }
}

fn payload(class: Option<&str>, value: Value) -> Option<Payload> {
    Some(Payload { class: class.map(Into::into), value })
}

#[tokio::test]
async fn each_side_reads_the_instances_of_the_other() -> Result<()> {
    let (zk, discovery, mut java) = start().await?;
    let payloads = [
        ("none", None, "null"),
        ("details", payload(Some("DiscoveryPeer$Details"), json!({"zone": "b"})), "Details zone b"),
        ("text", payload(None, json!("héllo")), "String héllo"),
        ("int", payload(None, json!(7)), "Integer 7"),
        ("long", payload(Some("java.lang.Long"), json!(7_000_000_000_i64)), "Long 7000000000"),
        ("list", payload(Some("java.util.ArrayList"), json!(["x", "y"])), "ArrayList [x, y]"),
        ("map", payload(Some("java.util.HashMap"), json!({"k": ["v"]})), "HashMap {k=[v]}"),
    ];
    for (id, payload, in_java) in payloads {
        let ours = instance("billing", id, payload);
        let stored = async || {
            let node = zk.get(format!("/services/billing/{id}")).await.unwrap();
            serde_json::from_slice::<Value>(&node.data).unwrap()
        };
        java.call(&["register", "billing", id, "DYNAMIC", SPEC]).await;
        assert_eq!(discovery.instances("billing").await?, std::slice::from_ref(&ours));
        let (their_json, described) =
            (stored().await, java.call(&["describe", "billing", id]).await);
        assert!(described.ends_with(&format!(", {}]", ours.uri())), "{described}");
        java.call(&["unregister", id]).await;

        let registration = discovery.register(ours).await?;
        assert_eq!(stored().await, their_json);
        assert_eq!(java.call(&["describe", "billing", id]).await, described);
        assert_eq!(java.call(&["payload", "billing", id]).await, in_java);
        assert_eq!(java.call(&["names"]).await, "[billing]");
        if id == "details" {
            assert_eq!(java.call(&["zone", "billing", id]).await, "b");
        }
        registration.unregister().await?;
    }

    for (value, in_java) in [
        (json!({"k": [1]}), "LinkedHashMap {k=[1]}"),
        (json!(["x", "y"]), "ArrayList [x, y]"),
        (json!(7_000_000_000_i64), "Long 7000000000"),
    ] {
        let classless = instance("billing", "a", payload(None, value.clone()));
        let registration = discovery.register(classless).await?;
        assert_eq!(java.call(&["payload", "billing", "a"]).await, in_java);
        assert_eq!(registration.instance().payload.unwrap().value, value);
        registration.unregister().await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_providers_of_both_sides_follow_instances_of_every_type() -> Result<()> {
    let (_zk, discovery, mut java) = start().await?;
    java.call(&["provide", "rust"]).await;
    let provider = discovery.provider("billing").await?;
    for (service_type, in_java) in [
        (ServiceType::Dynamic, "DYNAMIC"),
        (ServiceType::Static, "STATIC"),
        (ServiceType::Permanent, "PERMANENT"),
        (ServiceType::DynamicSequential, "DYNAMIC_SEQUENTIAL"),
    ] {
        let ours = ServiceInstance { service_type, ..instance("rust", "r", None) };
        let mut registration = discovery.register(ours).await?;
        for enabled in [true, false, true] {
            registration.update(|it| it.enabled = enabled).await?;
            let expected = if enabled { "[r]" } else { "[]" };
            eventually(expected, async || java.call(&["provided"]).await == expected).await;
        }
        registration.unregister().await?;
        eventually("Java sees it go", async || java.call(&["provided"]).await == "[]").await;

        provider.cache().wait_until(PATIENCE, |now| now.is_empty()).await?;
        java.call(&["register", "billing", "j", in_java, SPEC]).await;
        provider.cache().sync().await?;
        let theirs = ServiceInstance { service_type, ..instance("billing", "j", None) };
        assert_eq!(*provider.instance().unwrap().value(), theirs);
        // Java cannot unregister a sequential instance, so that type comes last.
        java.call(&["unregister", "j"]).await;
    }
    Ok(())
}

#[tokio::test]
async fn spring_and_we_honour_each_others_draining() -> Result<()> {
    const SPRING: [&str; 4] = [
        "org.springframework.cloud:spring-cloud-starter-zookeeper-discovery:4.3.0",
        "com.fasterxml.jackson.core:jackson-annotations:2.18.1",
        "com.fasterxml.jackson.core:jackson-core:2.18.1",
        "com.fasterxml.jackson.core:jackson-databind:2.18.1",
    ];
    let server = ZooKeeper::shared().await;
    let (servers, namespace) = (server.connect_string(), server.unique_path());
    let arguments = [&servers, &namespace[1..]];
    let mut spring = JavaPeer::start_in("spring", &SPRING, "SpringPeer", &arguments).await;
    let zk = Curator::builder(servers).namespace(namespace).connect().await?;
    zk.create("/services/billing").with_parents().await?;
    let discovery = ServiceDiscovery::new(&zk, "/services")?;

    let ours = ServiceInstance::new("rust", "host", 80).for_spring(&Default::default());
    let mut registration = discovery.register(ours).await?;
    for (enabled, balanced) in
        [(true, "[http://host:80]"), (false, "[]"), (true, "[http://host:80]")]
    {
        registration.update(|it| it.enabled = enabled).await?;
        assert_eq!(spring.call(&["balanced", "rust"]).await, balanced);
    }

    spring.call(&["register", "billing"]).await;
    let provider = discovery.provider("billing").await?;
    assert_eq!(provider.instance().unwrap().value().uri(), "http://spring:8080");
    for (status, is_up) in [("OUT_OF_SERVICE", false), ("up", true), ("DOWN", false), ("", true)] {
        spring.call(&["status", status]).await;
        assert_eq!(spring.call(&["balanced", "billing"]).await != "[]", is_up, "{status}");
        provider.cache().sync().await?;
        assert_eq!(provider.instance().is_some(), is_up, "{status}");
        assert_eq!(discovery.instances("billing").await?[0].enabled, is_up, "{status}");
    }
    Ok(())
}

#[tokio::test]
async fn groups_and_ttl_nodes_are_shared() -> Result<()> {
    let (zk, _, mut java) = start().await?;
    let member = GroupMember::join(&zk, "/group", "rust", "1").await?;
    java.call(&["join", "/group", "java", "2"]).await;
    let java_has = |data: &str| member.members().get("java").is_some_and(|theirs| theirs == data);
    eventually("we see Java", async || java_has("2")).await;
    member.set_data("3").await?;
    java.call(&["set-member", "4"]).await;
    eventually("we see its change", async || java_has("4")).await;
    eventually("it sees ours", async || java.call(&["members"]).await == "{java=4, rust=3}").await;
    member.leave().await?;
    eventually("it sees us go", async || java.call(&["members"]).await == "{java=4}").await;
    let member = GroupMember::join(&zk, "/group", "rust", "5").await?;
    assert_eq!(member.members().len(), 2);
    java.call(&["leave"]).await;
    eventually("we see it go", async || member.members().len() == 1).await;

    // Ours takes over a node that Java has stopped keeping.
    java.call(&["keep-ttl", "/job", "600000", "java"]).await;
    eventually("Java's node", async || zk.exists("/job").await.unwrap().is_some()).await;
    java.call(&["stop-ttl"]).await;
    let theirs = zk.get("/job").await?;
    let _node = TtlNode::builder(&zk, "/job", Duration::from_secs(600)).data("rust").await?;
    let ours = zk.get("/job").await?;
    assert_eq!((ours.stat.czxid, &ours.data[..]), (theirs.stat.czxid, &b"rust"[..]));
    eventually("a touch", async || zk.children("/job").await.unwrap().names == ["touch"]).await;
    Ok(())
}
