//! Values and barriers, each on one path with Java Curator.

use curator_recipes::Curator;
use curator_recipes::barriers::{Barrier, DoubleBarrier};
use curator_recipes::values::{
    AtomicInteger, AtomicLong, AtomicValue, IdGenerator, SharedCount, SharedValue,
};
use curator_test::{ZooKeeper, eventually, pending_until, within};
use tests::JavaPeer;

/// A Rust client and the Java program `class`, in one new namespace.
pub(crate) async fn pair(class: &str) -> (Curator, JavaPeer) {
    let server = ZooKeeper::shared().await;
    let (address, namespace) = (server.connect_string(), server.unique_path());
    let zk = Curator::builder(&address).namespace(&namespace).connect().await.unwrap();
    // Java creates its namespace only once, as a container. This child keeps the server from
    // removing it.
    zk.create("/anchor").await.unwrap();
    (zk, JavaPeer::start(class, &[&address, &namespace]).await)
}

/// Makes 20 requests through `zk`, one after the other.
///
/// A session's replies come in order. So a recipe that uses the same session can meanwhile make as
/// many steps, which is more than any recipe needs to find out whether it must wait.
pub(crate) async fn round_trips(zk: &Curator) {
    for _ in 0..20 {
        zk.exists("/").await.unwrap();
    }
}

/// Checks that our numbers and those in Java's answer are 1 to `last`, each once.
async fn assert_shared_out(mut ours: Vec<i64>, java: &mut JavaPeer, last: i64) {
    ours.extend(java.answer().await.split(',').map(|number| number.parse::<i64>().unwrap()));
    ours.sort_unstable();
    assert_eq!(ours, Vec::from_iter(1..=last));
}

async fn watched_by_java(zk: &Curator, path: &str) {
    let (server, path) = (ZooKeeper::shared().await, [zk.namespace().as_str(), path].concat());
    let is_javas = |(session, _): &(i64, String)| *session != zk.session().id().unwrap().0;
    eventually("Java waits", async || server.watches_under(&path).await.iter().any(is_javas)).await;
}

#[tokio::test]
async fn values_are_shared_with_java() {
    let (zk, mut java) = pair("ValuePeer").await;

    let count = SharedCount::start(&zk, "/count", -5).await.unwrap();
    java.call(&["count-start", "/count", "0"]).await;
    assert_eq!(java.call(&["count-get"]).await, "-5");
    assert_eq!(java.call(&["count-try-set", "70000"]).await, "true");
    eventually("we follow", async || count.get().unwrap().value == 70_000).await;
    assert!(count.try_set(&count.get().unwrap(), 8).await.unwrap());
    eventually("Java follows", async || java.call(&["count-get"]).await == "8").await;

    java.call(&["value-start", "/value", "java"]).await;
    let value = SharedValue::start(&zk, "/value", "rust".into()).await.unwrap();
    assert_eq!(value.get().unwrap().value, "java");
    value.set("".into()).await.unwrap();
    eventually("Java follows", async || java.call(&["value-get"]).await.is_empty()).await;
    java.call(&["value-set", "again"]).await;
    eventually("we follow", async || value.get().unwrap().value == "again").await;

    let int = AtomicInteger::new(&zk, "/int").unwrap();
    assert_eq!(java.call(&["int-add", "/int", "-300"]).await, "-300");
    assert_eq!(int.add(1000).await.unwrap().after, 700);
    assert_eq!(java.call(&["int-add", "/int", "1"]).await, "701");

    let bytes = AtomicValue::new(&zk, "/bytes").unwrap();
    assert!(bytes.initialize("a".into()).await.unwrap());
    assert_eq!(java.call(&["bytes-swap", "/bytes", "a", "b"]).await, "b");
    assert!(bytes.compare_and_set("b".into(), "c".into()).await.unwrap());

    let long = AtomicLong::new(&zk, "/long").unwrap().promoted_to_lock("/lock").unwrap();
    java.send(&["increments", "/long", "/lock", "100"]);
    let mut ours = Vec::new();
    for _ in 0..100 {
        ours.push(long.increment().await.unwrap().after);
    }
    assert_shared_out(ours, &mut java, 200).await;

    let ids = IdGenerator::new(AtomicLong::new(&zk, "/ids").unwrap(), 4).unwrap();
    let mut ours = vec![ids.next().await.unwrap()];
    java.send(&["ids", "/ids", "200"]);
    for _ in 1..200 {
        ours.push(ids.next().await.unwrap());
    }
    assert_shared_out(ours, &mut java, 400).await;
}

#[tokio::test]
async fn barriers_are_shared_with_java() {
    let (zk, mut java) = pair("ValuePeer").await;

    let gate = Barrier::new(&zk, "/gate").unwrap();
    gate.set().await.unwrap();
    java.send(&["barrier-wait", "/gate"]);
    watched_by_java(&zk, "/gate").await;
    gate.remove().await.unwrap();
    java.answer().await;
    java.call(&["barrier-set", "/gate"]).await;
    let mut waiting = Box::pin(gate.wait());
    pending_until("we have seen the barrier", &mut waiting, round_trips(&zk)).await;
    let (passed, _) =
        tokio::join!(within("the removal", waiting), java.call(&["barrier-remove", "/gate"]));
    passed.unwrap();

    // The member with the lowest name leaves last, and names are random. It takes many rounds to
    // see each side as the lowest in each case.
    for round in 0..24 {
        let (path, java_is_first) = (format!("/round-{round}"), round % 2 == 0);
        let barrier = DoubleBarrier::new(&zk, &path, 2).unwrap();
        let member = if java_is_first {
            java.send(&["enter", &path, "2"]);
            has_members(&zk, &path, 1).await;
            let member = within("we enter", barrier.enter()).await.unwrap();
            java.answer().await;
            member
        } else {
            let mut entering = tokio::spawn(async move { barrier.enter().await });
            has_members(&zk, &path, 1).await;
            pending_until("we wait for Java", &mut entering, round_trips(&zk)).await;
            java.call(&["enter", &path, "2"]).await;
            within("we enter", entering).await.unwrap().unwrap()
        };
        if round % 4 < 2 {
            java.send(&["leave"]);
            pending_until("Java waits for us", java.answer(), watched_by_java(&zk, &path)).await;
            within("we leave", member.leave()).await.unwrap();
            java.answer().await;
        } else {
            let mut leaving = tokio::spawn(member.leave());
            pending_until("we wait for Java", &mut leaving, round_trips(&zk)).await;
            java.call(&["leave"]).await;
            within("we leave", leaving).await.unwrap().unwrap();
        }
        has_members(&zk, &path, 0).await;
    }
}

async fn has_members(zk: &Curator, path: &str, count: u32) {
    let children = async || zk.exists(path).await.unwrap().map_or(0, |stat| stat.num_children);
    eventually("the number of members", async || children().await == count).await;
}
