//! Every operation, on a real server.

use curator_test::ZooKeeper;

use crate::support::{connect, path, persistent};

#[tokio::test]
async fn a_created_node_exists() {
    let zk = ZooKeeper::shared().await;
    let (client, node) = (connect(zk.connect_string()).await, path(&zk.unique_path()));
    let created = client.session().create(persistent(&node)).await.unwrap();
    assert_eq!(client.session().exists(&node).await.unwrap(), Some(created.stat));
}
