//! Locks and semaphores.

mod crowds;
mod displaced;
mod ensemble;
mod faults;
mod guards;
mod keyed;
mod multi;
mod mutex;
mod outages;
mod paths;
mod property;
mod rwlock;
mod semaphore;
mod telemetry;

use std::time::Duration;

use curator_recipes::guard::Guard;
use curator_recipes::locks::participants;
use curator_recipes::{Curator, ZPath};
use curator_test::{Match, Op, Proxy, eventually, pending_until, within};
use tokio::task::JoinHandle;

use crate::support::Site;

pub(crate) const PATH: &str = "/lock";

/// A deadline for a wait that must time out.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(150);

/// The ids of the participants at [`PATH`], with a star before each holder.
pub(crate) async fn line_up(zk: &Curator) -> Vec<String> {
    let found = participants(zk, PATH).await.unwrap();
    found
        .iter()
        .map(|one| format!("{}{}", if one.is_holder { "*" } else { "" }, one.id()))
        .collect()
}

pub(crate) async fn until_line_up(zk: &Curator, expected: &[&str]) {
    eventually(&format!("the line-up is {expected:?}"), async || line_up(zk).await == expected)
        .await;
}

/// How many watch events a client has had, counting all that the server has sent so far.
pub(crate) async fn events((zk, proxy): &(Curator, Proxy)) -> usize {
    zk.exists(PATH).await.unwrap();
    proxy.count(Match::reply(Op::WatchEvent))
}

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

pub(crate) fn node_of(guard: &Guard) -> ZPath {
    guard.nodes().next().unwrap().clone()
}

/// A client whose leases are short, behind a proxy.
pub(crate) async fn hasty_client(site: &Site) -> (Curator, Proxy) {
    let proxy = site.server.proxy();
    let builder = Curator::builder(proxy.connect_string()).namespace(&site.namespace);
    (builder.session_timeout(Duration::from_secs(5)).connect().await.unwrap(), proxy)
}
