//! A tree that all clients change, and each caches.

use curator_recipes::cache::{Cache, CacheEvent, Snapshot};

use super::prelude::*;
use crate::trial::history::Nodes;

impl Work {
    pub const TREE_WRITE: Self = Self("TreeWrite");
    pub const CACHE_SYNC: Self = Self("CacheSync");
}

#[derive(Debug)]
pub(super) struct CachedTree;

#[async_trait(?Send)]
impl Workload for CachedTree {
    fn works(&self) -> Vec<Work> {
        vec![Work::TREE_WRITE, Work::CACHE_SYNC]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(paths::TREE).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        // Reading everything again at intervals would hide a change that the cache has missed.
        let never = Duration::from_secs(7 * 24 * 3600);
        let cache = Cache::tree(&worker.zk, paths::TREE).refresh_interval(never).start()?;
        let replayed = RefCell::new(Nodes::new());
        let replaying =
            cache.subscribe().for_each(async |it| replay(it, &mut replayed.borrow_mut()));
        let working = async {
            let both = try_join(worker.change_tree(), worker.compare(&cache));
            worker.until_rest(both.map_ok(drop)).await?;
            loop {
                let (snapshot, replayed) = (nodes(&cache.snapshot()), replayed.borrow().clone());
                worker.history.record(Event::Cached { snapshot, replayed });
                sleep(REPORT).await;
            }
        };
        try_join(replaying.map(Ok), working).await.map(|((), ())| ())
    }

    async fn inspect(&self, auditor: &Auditor<'_>, history: &[Record]) -> Result<usize> {
        let (mut served, mut open) = (Nodes::new(), vec![paths::TREE.to_owned()]);
        while let Some(path) = open.pop() {
            open.extend(auditor.children(&path).await?);
            served.extend(auditor.zk.exists(&path).await?.map(|stat| (path, stat.mzxid.0)));
        }
        let agrees = |client: &&str| {
            let last = history.iter().rev().find_map(|record| match &record.event {
                Event::Cached { snapshot, replayed } if record.by == *client => {
                    Some([snapshot, replayed])
                }
                _ => None,
            });
            last == Some([&served; 2])
        };
        let amiss = resting(history).filter(|client| !agrees(client)).count();
        auditor.history.record(Event::Served(served));
        Ok(amiss)
    }
}

impl Worker {
    async fn change_tree(&self) -> Result<()> {
        loop {
            sleep_about(600).await;
            let (operation, path) = (self.begin(Work::TREE_WRITE), any_node());
            operation.end(match fastrand::u8(..4) {
                0 => self.zk.delete(path).recursive().quiet().await,
                _ => self
                    .zk
                    .create(path)
                    .data(&operation.name)
                    .with_parents()
                    .or_set()
                    .await
                    .map(drop),
            });
        }
    }

    async fn compare(&self, cache: &Cache) -> Result<()> {
        loop {
            sleep_about(800).await;
            let (operation, path) = (self.begin(Work::CACHE_SYNC), any_node());
            let compared = async {
                let before = self.zk.exists(&path).await?.map(|stat| stat.mzxid.0);
                let cached = cache.sync().await?.get(&path).map(|node| node.stat().mzxid.0);
                let after = self.zk.exists(&path).await?.map(|stat| stat.mzxid.0);
                self.history.record(Event::Compared { path, before, cached, after });
                Ok::<_, curator_recipes::Error>(())
            };
            operation.end(compared.await);
        }
    }
}

fn any_node() -> String {
    let depth = fastrand::u8(1..=3);
    (0..depth).fold(paths::TREE.into(), |path, _| format!("{path}/{}", fastrand::char('a'..='c')))
}

fn nodes(snapshot: &Snapshot) -> Nodes {
    snapshot.iter().map(|node| (node.path().to_string(), node.stat().mzxid.0)).collect()
}

/// # Panics
///
/// If the event does not follow from those before it.
fn replay(event: CacheEvent, nodes: &mut Nodes) {
    let (old, new) = match &event {
        CacheEvent::Created(new) => (None, Some(new)),
        CacheEvent::Changed { old, new } => (Some(old), Some(new)),
        CacheEvent::Deleted(old) => (Some(old), None),
        _ => return,
    };
    let path = old.or(new).expect("each of these events has a node").path().to_string();
    assert_eq!(nodes.remove(&path), old.map(|old| old.stat().mzxid.0), "a gap before {event:?}");
    nodes.extend(new.map(|new| (path, new.stat().mzxid.0)));
}
