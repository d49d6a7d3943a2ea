//! Locks and semaphores.

mod mutex;

use std::time::Duration;

use curator_recipes::Curator;
use curator_recipes::locks::participants;
use curator_test::{eventually, within};
use tokio::task::JoinHandle;

use crate::support::Site;

pub(crate) const PATH: &str = "/lock";

/// A deadline for a wait that must time out.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(150);

/// Waits until `path` has `count` holders and waiters.
pub(crate) async fn until_queued(zk: &Curator, path: &str, count: usize) {
    let what = format!("{path} has {count} participants");
    eventually(&what, async || participants(zk, path).await.unwrap().len() == count).await;
}

/// Starts `contender` and waits until it stands in the queue at [`PATH`].
pub(crate) async fn enqueue<F>(zk: &Curator, contender: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let before = participants(zk, PATH).await.unwrap();
    let task = tokio::spawn(contender);
    eventually("the contender queues", async || {
        let now = participants(zk, PATH).await.unwrap();
        now.iter().any(|now| before.iter().all(|before| before.node != now.node))
    })
    .await;
    task
}

/// The guard that a spawned contender gets.
pub(crate) async fn granted<T>(task: JoinHandle<curator_recipes::Result<T>>) -> T {
    within("the contender acquires", task).await.unwrap().unwrap()
}

/// Waits until the namespace has `count` watches, which shows that waiters have come to rest.
pub(crate) async fn until_watches(site: &Site, count: usize) {
    let watches = async || site.server.watches_under(&site.namespace).await.len() == count;
    eventually(&format!("there are {count} watches"), watches).await;
}

/// Waits until no ephemeral node and no watch is left. The clients must still be open.
pub(crate) async fn assert_clean(site: &Site) {
    let prefix = format!("{}/", site.namespace);
    eventually("no node is left", async || {
        !site.server.server(0).ephemerals().await.iter().any(|(_, path)| path.starts_with(&prefix))
    })
    .await;
    site.assert_no_watches().await;
}
