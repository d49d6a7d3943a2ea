//! Ledger ids, drawn from the same sequence numbers as Java clients draw theirs.

use curator_framework::{CreateMode, Curator, ErrorKind, ZPath, unless};
use futures::future::join3;
use parking_lot::Mutex;

use super::Folder;
use super::layout::FIRST_LONG_ID;
use crate::{Error, Layout, LedgerId, Result};

/// Draws ids by creating sequential nodes under a counter.
///
/// Counter 0 is `idgen`, or the root itself in the flat layout. When a counter overflows, the next
/// takes over: `idgen-long/HOB-1` and so on, whose number becomes the high half of the id. Counters
/// are persistent nodes, since a container would be removed and start again at 0.
#[derive(Default)]
pub(super) struct IdGenerator {
    /// The number and the node of the counter that was seen last. It saves a round trip.
    counter: Mutex<(u64, Option<Folder>)>,
}

/// An id, and the ephemeral node that it was drawn with. Dropping it deletes that node.
pub(super) struct Drawn {
    pub(super) id: LedgerId,
    pub(super) node: ZPath,
    /// `None` once the node is known to be gone.
    zk: Option<Curator>,
}

impl Drawn {
    pub(super) fn note_deleted(&mut self) {
        self.zk = None;
    }
}

impl Drop for Drawn {
    fn drop(&mut self) {
        if let Some(zk) = &self.zk {
            drop(zk.delete(&self.node).unique().guaranteed().send());
        }
    }
}

impl IdGenerator {
    /// Reads the usual counter in advance, to save the first draw a round trip. An error is ignored
    /// here, as the draw will meet it again.
    pub(super) async fn warm_up(&self, zk: &Curator, root: &str) {
        let counter = Folder::in_cluster(zk, root, &format!("{root}/idgen")).await;
        self.counter.lock().1 = counter.ok();
    }

    /// An id near the next one, as a guess at the folder that its ledger will lie in.
    pub(super) fn expected(&self) -> LedgerId {
        let (high, counter) = &*self.counter.lock();
        // A node's `cversion` counts the creations and the deletions of its children.
        let stat = counter.as_ref().and_then(Folder::stat);
        let changes =
            stat.map_or(0, |stat| i64::from(stat.cversion) + i64::from(stat.num_children));
        LedgerId((high << 32) | (changes.max(0).cast_unsigned() / 2))
    }

    pub(super) async fn draw(&self, zk: &Curator, root: &str, layout: Layout) -> Result<Drawn> {
        let (mut high, mut known) = self.counter.lock().clone();
        let long = format!("{root}/idgen-long");
        loop {
            let path = match (layout, high) {
                (Layout::Flat, 0) => root.to_owned(),
                (Layout::Flat, _) | (_, FIRST_LONG_ID..) => {
                    let reason = format!("the layout {layout:?} has no ledger ids left");
                    return Err(Error::BadMetadata { path: root.into(), reason });
                }
                (_, 0) => format!("{root}/idgen"),
                (_, _) => format!("{long}/HOB-{high:010}"),
            };
            let name = format!("{path}/ID-");
            let usable = known.take().filter(|known| **known.path() == *path && known.exists());
            let create = match usable.and_then(|counter| counter.create(&name, "").ok()) {
                Some(create) => create,
                None => {
                    let counter = Folder::in_cluster(zk, root, &path).await?;
                    counter.make().await?;
                    counter.create(&name, "")?
                }
            };
            let create = async {
                // In the flat layout the node lies among the ledgers, where Java skips only names
                // that start with `ID-`.
                let create = create.mode(CreateMode::EphemeralSequential).protected_with("ID-");
                let created = create.await?;
                Ok(Drawn { id: LedgerId(0), node: created.path, zk: Some(zk.clone()) })
            };
            let (drawn, counter, long_counters) = join3(
                create,
                Folder::in_cluster(zk, root, &path),
                zk.children(&long).into_future(),
            )
            .await;
            *self.counter.lock() = (high, Some(counter?));
            let Some(mut drawn) = unless(ErrorKind::NoNode, drawn)? else { continue };
            let number = |name: &String| name.strip_prefix("HOB-")?.parse::<u64>().ok();
            // Like Java, stop using counter 0 as soon as the folder `idgen-long` exists.
            let newest = unless(ErrorKind::NoNode, long_counters)?
                .map(|counters| counters.names.iter().filter_map(number).fold(1, u64::max));
            let newest = newest.filter(|_| layout != Layout::Flat).unwrap_or(0);
            match drawn.node.rsplit_once("ID-").and_then(|(_, digits)| digits.parse::<u64>().ok()) {
                Some(low) if low < FIRST_LONG_ID && newest <= high => {
                    drawn.id = LedgerId(high << 32 | low);
                    return Ok(drawn);
                }
                _ => high = newest.max(high + 1).min(FIRST_LONG_ID),
            }
        }
    }
}
