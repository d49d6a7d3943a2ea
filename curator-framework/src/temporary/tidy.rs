//! Deleting the temporary parents that this client has finished with.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;

use super::{MARKED, in_background, is_temporary};
use crate::{
    CreateMode, Curator, Deadline, ErrorKind, Lifecycle, NewNode, Op, Result, Stat, Version, ZPath,
    unless,
};

/// The pause between two rounds of deletions. Short rounds keep each burst of requests small.
const TICK: Duration = Duration::from_millis(100);

/// How many rounds a path stays after its last use, so that a busy lock need not create its path
/// for every turn.
const LINGER: u8 = 5;

impl Curator {
    /// Says that this client has deleted a child of `folder`, as a recipe does when it releases.
    ///
    /// Half a second later, or when the client closes, `folder` and then each of its ancestors is
    /// deleted if it is a [temporary parent](crate::ops::Create::with_temporary_parents) without
    /// children. Another use of `folder` within that time puts the deletion off.
    ///
    /// The deletion is scheduled at once, so the future can be dropped. The future waits for the
    /// client's first sweep, which deletes the temporary parents that other clients have left, for
    /// a second at most. Await it in a `release`. Then even a program that exits right afterwards
    /// removes what its previous run left.
    pub fn tidy(&self, folder: &ZPath) -> impl Future<Output = ()> + Send + use<> {
        self.tidy_after(self.namespace().join(folder), LINGER);
        self.shared().temporaries.sweeps.first_is_over()
    }

    fn tidy_after(&self, whole_path: ZPath, rounds: u8) {
        if !whole_path.is_root() && self.shared().temporaries.unused.add(whole_path, rounds) {
            in_background(self, tidy_all);
        }
    }
}

/// The paths that the client has released within the last [`LINGER`] rounds, each with the number
/// of rounds until it is due. It is `None` while no job is running.
#[derive(Default)]
pub(super) struct Unused(Mutex<Option<BTreeMap<ZPath, u8>>>);

impl Unused {
    /// Returns whether a job must be started.
    fn add(&self, path: ZPath, rounds: u8) -> bool {
        let mut paths = self.0.lock();
        let is_first = paths.is_none();
        let left = paths.get_or_insert_default().entry(path).or_default();
        *left = rounds.max(*left);
        is_first
    }

    pub(super) fn postpone(&self, path: &ZPath) {
        if let Some(left) = self.0.lock().as_mut().and_then(|paths| paths.get_mut(path)) {
            *left = LINGER;
        }
    }

    /// Counts `rounds` rounds, and takes the paths that are due. `None` ends the job.
    fn take_due(&self, rounds: u8) -> Option<Vec<ZPath>> {
        let mut paths = self.0.lock();
        paths.take_if(|paths| paths.is_empty());
        let mut due = Vec::new();
        paths.as_mut()?.retain(|path, left| {
            *left = left.saturating_sub(rounds);
            if *left == 0 {
                due.push(path.clone());
            }
            *left > 0
        });
        Some(due)
    }
}

/// The background job. Each round handles all paths that are due side by side, so it keeps up with
/// any rate of releases.
async fn tidy_all(zk: Curator) {
    loop {
        Deadline::after(TICK).run(zk.closing()).await;
        let rounds = if zk.lifecycle() == Lifecycle::Started { 1 } else { LINGER };
        let Some(due) = zk.shared().temporaries.unused.take_due(rounds) else { return };
        for (path, result) in due.iter().zip(join_all(due.iter().map(|path| tidy(&zk, path))).await)
        {
            match result {
                Err(error) if error.kind().is_outage() => zk.tidy_after(path.clone(), LINGER),
                // An ACL may forbid it, which is no fault of the program's.
                Err(error) => tracing::debug!(%error, "a temporary parent stays"),
                Ok(()) => {}
            }
        }
    }
}

async fn tidy(zk: &Curator, path: &ZPath) -> Result<()> {
    let stat = zk.session().exists(path).await?;
    if stat.is_some_and(|stat| !is_temporary(&stat)) {
        return Ok(());
    }
    // We forget the path even if it has children. The client that owns those will delete it later.
    zk.shared().temporaries.known.lock().remove(path);
    let is_gone = match stat {
        Some(stat) => remove(zk, path, stat).await?,
        None => true,
    };
    if is_gone && let Some(parent) = path.parent() {
        zk.tidy_after(parent, 0);
    }
    Ok(())
}

/// Deletes the temporary node that was read as `stat` if it is unused, and says whether it did.
///
/// The delete names the version, which protects data that was set since the read. That is not
/// enough: the request may arrive late, when a user has created another node at the path and set it
/// once. So the transaction also creates and deletes a sequential child. The child gets the
/// expected number only if the node's count of children ever created is still as we read it.
pub(super) async fn remove(zk: &Curator, path: &ZPath, stat: Stat) -> Result<bool> {
    if stat.num_children > 0 {
        return Ok(false);
    }
    let (prefix, expected) = crate::transaction::new_child_probe(path, &stat)?;
    let ops = vec![
        Op::Create(NewNode::new(&prefix, CreateMode::PersistentSequential)?),
        Op::Delete(expected, Version::Any),
        Op::Delete(path.clone(), MARKED),
    ];
    let removed = match zk.session().multi(ops).await {
        // A full quota leaves no room for the child. Only deletions can free the quota, so we
        // delete by the version alone.
        Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
            zk.session().delete(path, MARKED).await
        }
        result => result.map(drop),
    };
    match unless(ErrorKind::NoNode, removed) {
        Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NotEmpty) => {
            Ok(false)
        }
        removed => Ok(removed?.is_some()),
    }
}
