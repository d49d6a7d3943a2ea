//! Deleting the temporary parents that other clients have left.
//!
//! A client that crashes leaves its temporary parents behind. These leftovers pile up only in
//! folders where new paths keep being made. So a client that makes a path looks at a random sample
//! of its siblings, and takes further samples for as long as it finds leftovers.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::tidy::remove;
use super::{in_background, is_temporary};
use crate::{Curator, Deadline, Result, Stat, ZPath};

/// Within this time, a client sweeps each folder at most once, and at most [`FOLDERS`] folders.
const PERIOD: Duration = Duration::from_secs(60);
const FOLDERS: usize = 16;

/// How many nodes a sweep reads at once. A sweep that finds no leftover reads no more than this in
/// all.
const SAMPLE: usize = 64;

/// How many more nodes it may look at for each one that it deletes.
const READS_PER_DELETION: usize = 8;

/// A folder with more children is not listed: the reply would be a burden to the server.
const MOST_CHILDREN: u32 = 100_000;

#[derive(Default)]
pub(super) struct Sweeps(Mutex<State>);

#[derive(Default)]
struct State {
    /// The folders that were swept within the last [`PERIOD`], and when.
    recent: Vec<(ZPath, Instant)>,
    /// Cancelled when the client's first sweep is over.
    first: Option<CancellationToken>,
}

impl Sweeps {
    /// Decides whether to sweep `folder` now. If so, it gives a token that the sweep must cancel
    /// when it ends.
    fn begin(&self, folder: &ZPath) -> Option<CancellationToken> {
        let State { recent, first } = &mut *self.0.lock();
        recent.retain(|(_, at)| at.elapsed() < PERIOD);
        if recent.len() >= FOLDERS || recent.iter().any(|(swept, _)| swept == folder) {
            return None;
        }
        recent.push((folder.clone(), Instant::now()));
        let over = CancellationToken::new();
        first.get_or_insert_with(|| over.clone());
        Some(over)
    }

    pub(super) fn first_is_over(&self) -> impl Future<Output = ()> + Send + use<> {
        let running = self.0.lock().first.clone().filter(|first| !first.is_cancelled());
        async move {
            if let Some(sweep) = running {
                Box::pin(Deadline::after(Duration::from_secs(1)).run(sweep.cancelled())).await;
            }
        }
    }
}

/// Sweeps the siblings of a node that was just made, unless they lie outside the view's namespace.
pub(crate) fn sweep_beside(zk: &Curator, made: &ZPath) {
    let Some(folder) = made.parent().filter(|folder| folder.is_within(zk.namespace())) else {
        return;
    };
    let Some(over) = zk.shared().temporaries.sweeps.begin(&folder) else { return };
    let (over, made) = (over.drop_guard(), made.clone());
    in_background(zk, |zk| async move {
        let _over = over;
        let mut sweep = Sweep { zk, spared: made, reads_left: SAMPLE };
        if let Err(error) = sweep.run(&folder).await {
            tracing::debug!(%error, "a sweep for temporary parents ended early");
        }
    });
}

struct Sweep {
    zk: Curator,
    /// The node that this client has just made.
    spared: ZPath,
    reads_left: usize,
}

impl Sweep {
    async fn run(&mut self, folder: &ZPath) -> Result<()> {
        match self.zk.session().exists(folder).await? {
            Some(stat) if (2..=MOST_CHILDREN).contains(&stat.num_children) => {
                self.below(folder).await
            }
            _ => Ok(()),
        }
    }

    /// Deletes leftovers at any depth below `folder`, passing through temporary nodes only.
    fn below<'a>(&'a mut self, folder: &'a ZPath) -> BoxFuture<'a, Result<()>> {
        async move {
            let names = self.zk.session().children(folder).await?.names;
            let mut paths: Vec<_> =
                names.iter().filter_map(|name| folder.child(name).ok()).collect();
            paths.retain(|path| *path != self.spared);
            paths.sort();
            fastrand::shuffle(&mut paths);
            let mut rest = &paths[..];
            // Half of the reads are kept for the levels below.
            while let count @ 1.. = rest.len().min(self.reads_left.div_ceil(2)).min(SAMPLE) {
                self.reads_left -= count;
                self.sample(rest.split_off(..count).expect("there are as many")).await;
            }
            Ok(())
        }
        .boxed()
    }

    /// A node that cannot be read or deleted is passed over: it may be another tenant's.
    async fn sample(&mut self, paths: &[ZPath]) {
        let zk = self.zk.clone();
        let stats = join_all(paths.iter().map(|path| temporary(&zk, path))).await;
        let found = paths.iter().zip(stats).filter_map(|(path, stat)| Some((path, stat?)));
        let (mut empty, parents): (Vec<_>, Vec<_>) =
            found.partition(|(_, stat)| stat.num_children == 0);
        for (path, stat) in parents {
            if self.reads_left > 0
                && stat.num_children <= MOST_CHILDREN
                && self.below(path).await.is_ok()
            {
                empty.extend(temporary(&zk, path).await.map(|stat| (path, stat)));
            }
        }
        let removals = empty.into_iter().map(|(path, stat)| remove(&zk, path, stat));
        let removed = join_all(removals).await.iter().filter(|it| matches!(it, Ok(true))).count();
        self.reads_left += READS_PER_DELETION * removed;
    }
}

async fn temporary(zk: &Curator, path: &ZPath) -> Option<Stat> {
    zk.session().exists(path).await.ok()?.filter(is_temporary)
}
