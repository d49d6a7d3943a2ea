//! The node that shows that a transaction was applied, and its clean-up.
//!
//! A receipt is an empty persistent node called `receipt-<lifetime in seconds>-<uuid>`. It must
//! outlive its session, since an expiry is when it is needed most.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::call::{Call, Options, unless};
use crate::{Curator, ErrorKind, Result, Version, ZPath};

const PREFIX: &str = "receipt-";

/// One call's receipt. Dropping it deletes the node, if there may be one.
pub(super) struct Receipt {
    pub(super) path: ZPath,
    pub(super) folder: ZPath,
    zk: Curator,
    made: Instant,
    is_kept: AtomicBool,
}

impl Receipt {
    pub(super) fn new(zk: &Curator, folder: ZPath) -> Result<Self> {
        let seconds = zk.config().receipt_lifetime.as_secs().saturating_add(1);
        let path = folder.child(&format!("{PREFIX}{seconds}-{}", Uuid::new_v4()))?;
        Ok(Self { path, folder, zk: zk.unpinned(), made: Instant::now(), is_kept: false.into() })
    }

    /// Whether nobody can have swept it away yet, so that its absence means something.
    pub(super) fn is_fresh(&self) -> bool {
        self.made.elapsed() < self.zk.config().receipt_lifetime / 2
    }

    /// Leaves the node alone: there is none, or it must fend off a copy that is still on its way.
    pub(super) fn keep(&self) {
        self.is_kept.store(true, Ordering::Relaxed);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if *self.is_kept.get_mut() {
            return;
        }
        let (path, folder) = (self.path.clone(), self.folder.clone());
        drop(self.zk.in_background(|zk| async move {
            let is_due = zk.shared().sweeps.is_due(zk.namespace().join(&folder));
            let expired = if is_due { expired(&zk, &folder).await } else { Ok(Vec::new()) };
            let mut call = Call::new(Options::new(&zk));
            for path in [&path].into_iter().chain(expired.iter().flatten()) {
                unless(
                    ErrorKind::NoNode,
                    call.repeat(|session| session.delete(path, Version::Any)).await,
                )?;
            }
            // Others' receipts may be closed to us; their owners' next calls will see to them.
            unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, expired))
        }));
    }
}

/// The receipts in `folder` whose lifetime is over. The newest, usually ours, tells the servers' time.
async fn expired(zk: &Curator, folder: &ZPath) -> Result<Vec<ZPath>> {
    let mut receipts = Vec::new();
    for name in zk.children(folder).await?.names {
        let lifetime = || name.strip_prefix(PREFIX)?.split_once('-')?.0.parse::<i64>().ok();
        if let Some(seconds) = lifetime() {
            receipts.push((folder.child(&name)?, seconds.saturating_mul(1000)));
        }
    }
    let nodes = zk.get_many(receipts.iter().map(|(path, _)| path)).uncompressed().await?;
    let now = nodes.iter().flatten().map(|node| node.stat.ctime).max().unwrap_or_default();
    let is_over = |ctime: i64, lifetime| now.saturating_sub(ctime) > lifetime;
    let expired = receipts.into_iter().zip(nodes).filter_map(|((path, lifetime), node)| {
        is_over(node.ok()?.stat.ctime, lifetime).then_some(path)
    });
    Ok(expired.collect())
}

/// The folders that this client has swept lately.
#[derive(Default)]
pub(crate) struct Sweeps(Mutex<Option<(Instant, HashSet<ZPath>)>>);

impl Sweeps {
    fn is_due(&self, folder: ZPath) -> bool {
        const INTERVAL: Duration = Duration::from_secs(3600);
        const MAX_FOLDERS: usize = 1024;
        let mut swept = self.0.lock();
        swept.take_if(|(since, folders)| since.elapsed() > INTERVAL || folders.len() > MAX_FOLDERS);
        swept.get_or_insert_with(|| (Instant::now(), HashSet::new())).1.insert(folder)
    }
}
