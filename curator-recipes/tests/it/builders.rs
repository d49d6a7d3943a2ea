//! The conventions for the builders and text arguments of nodes, discovery, settings and partitions.

use curator_recipes::ErrorKind;
use curator_recipes::discovery::ServiceDiscovery;
use curator_recipes::migrations::Migrations;
use curator_recipes::nodes::{GroupMember, PersistentNode, TtlNode};
use curator_recipes::partitions::Partitioner;
use curator_recipes::settings::Settings;
use curator_test::PATIENCE;

use crate::support::Site;

/// Compiles only for a builder that can be cloned and awaited in a spawned task.
async fn refusal<B, T>(builder: B) -> Option<ErrorKind>
where
    B: Clone + IntoFuture<Output = curator_recipes::Result<T>, IntoFuture: Send + 'static>,
{
    builder.clone().await.err().map(|error| error.kind())
}

#[tokio::test]
async fn builders_are_clone_and_report_a_bad_path_when_awaited() {
    #[derive(serde::Deserialize)]
    struct NotClone;
    let zk = Site::new().await.client().await;
    let discovery = ServiceDiscovery::new(&zk, "/services").unwrap();
    let refusals = [
        refusal(PersistentNode::builder(&zk, "no slash")).await,
        refusal(TtlNode::builder(&zk, "no slash", PATIENCE)).await,
        refusal(Settings::<NotClone>::node(&zk, "no slash")).await,
        refusal(discovery.provider(String::new())).await,
    ];
    assert_eq!(refusals, [Some(ErrorKind::InvalidPath); 4]);
    assert_eq!(refusal(Partitioner::new(&zk, "/shards").unwrap().worker("a")).await, None);
}

#[tokio::test]
async fn names_can_be_owned_strings() {
    let zk = Site::new().await.client().await;
    let name = || String::from("name");
    let discovery = ServiceDiscovery::new(&zk, "/services").unwrap();
    assert_eq!(discovery.instances(name()).await.unwrap(), []);
    assert_eq!(discovery.instance(name(), name()).await.unwrap(), None);
    assert!(discovery.cache(name()).await.unwrap().snapshot().is_empty());
    assert_eq!(GroupMember::join(&zk, "/group", name(), "").await.unwrap().id(), "name");
    assert_eq!(Partitioner::new(&zk, "/shards").unwrap().checkpoint(name()).await.unwrap(), None);
    let migrations = Migrations::new(&zk, "/locks", "/done", name()).unwrap();
    assert_eq!(migrations.clone().apply().await.unwrap(), 0);
}
