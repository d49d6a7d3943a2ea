//! Our migrations and those of Java's `MigrationManager` continue each other.

use curator_recipes::migrations::Migrations;
use curator_recipes::{CreateMode, Curator, Transaction};
use curator_test::ZooKeeper;
use tests::JavaPeer;

const LIBRARIES: [&str; 2] =
    ["org.apache.curator:curator-x-async:5.9.0", "org.apache.curator:curator-recipes:5.9.0"];

/// The list that `MigrationPeer` has.
const LIST: [fn(Transaction) -> Transaction; 4] = [
    |tree| tree.create("/a", "").create("/a/b,%}é", vec![0, 10, 127, 128, 255]),
    |tree| {
        let tree = tree.check("/a", 0).set("/a", "one");
        let tree = tree.create_as("/a/n-", "x", CreateMode::PersistentSequential);
        tree.create_as("/box", "x", CreateMode::Container)
    },
    |tree| tree.delete("/a/b,%}é"),
    |tree| tree.set_if("/a", "two", 1),
];

#[tokio::test]
async fn each_side_accepts_what_the_other_has_applied() {
    let server = ZooKeeper::shared().await;
    let (address, namespace) = (server.connect_string(), server.unique_path());
    let (library, arguments) = (LIBRARIES, [&address, &namespace[1..]]);
    let mut java = JavaPeer::start_in("migrations", &library, "MigrationPeer", &arguments).await;
    let zk = Curator::builder(&address).namespace(&namespace).connect().await.unwrap();
    let apply = async |length: usize| {
        let empty = Migrations::new(&zk, "/locks", "/done", "app").unwrap();
        LIST[..length].iter().copied().fold(empty, Migrations::then).apply().await.unwrap()
    };
    assert_eq!(apply(1).await, 1);
    java.call(&["migrate", "2"]).await;
    assert_eq!(apply(3).await, 1);
    java.call(&["migrate", "4"]).await;
    assert_eq!(apply(4).await, 0);
    let node = zk.get("/a").await.unwrap();
    assert_eq!((&node.data[..], node.stat.version), (&b"two"[..], 2));
}
