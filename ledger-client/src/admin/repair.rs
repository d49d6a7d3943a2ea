//! Restoring the missing copies that a verification finds.

use std::num::NonZeroU64;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::census::{Census, Depth, Hole, Shortfall, Void};
use super::copier::Copier;
use super::ledgers::Outcome;
use super::{Admin, AdminError, Report, Scope};
use crate::metadata::ZooKeeperStore;
use crate::{BookieError, EntryId, Error, LedgerMetadata, Result};

const DEFAULT_RATE: NonZeroU64 = NonZeroU64::new(32 << 20).expect("it is not zero");

/// A repair to be run. Awaiting it gives its [`Report`].
///
/// It checks the ledgers as a [verification](Admin::verify) does, and copies each missing entry to
/// the bookie that should have it. So it usually needs no spare bookie. A bookie is replaced only
/// if it is read-only or no longer exists. A bookie that is stopped or does not answer is left
/// alone, because it may come back. No writer is fenced.
///
/// # Errors
///
/// [`Incomplete`](AdminError::Incomplete) if some ledgers still lack copies. Even in those ledgers,
/// everything that could be repaired has been.
///
/// # Cancel safety
///
/// Entries that were copied to their own bookie stay, and the next run copies only the rest. The
/// replacement of a bookie starts again at the beginning of its fragment.
#[derive(Clone, Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct Repair {
    admin: Admin,
    scope: Scope,
    rate: NonZeroU64,
    accepts_loss: bool,
}

impl Admin {
    /// Gives every entry in `scope` all its copies again.
    pub fn repair(&self, scope: Scope) -> Repair {
        Repair { admin: self.clone(), scope, rate: DEFAULT_RATE, accepts_loss: false }
    }
}

impl Repair {
    /// Limits the copying to this many bytes a second. The default is 32 MiB.
    pub fn rate(self, bytes_per_second: NonZeroU64) -> Self {
        Self { rate: bytes_per_second, ..self }
    }

    /// Accepts that [lost](Error::is_lost) entries are gone, instead of failing on them. A bookie
    /// that no longer exists is then replaced even where it had the only copy. If it ever returns
    /// with its disks, it will erase that copy.
    pub fn accept_loss(self) -> Self {
        Self { accepts_loss: true, ..self }
    }

    async fn run(self) -> Result<Report> {
        let admin = &self.admin;
        let (ledgers, meter) = admin.scan_scope(&self.scope, "repairing ledgers").await?;
        let census = Census::new(admin, Depth::Full).await?;
        let copier = Copier::new(admin, Some(self.rate), meter);
        let job = &Job { options: &self, census, copier };
        let repair = |ledger| job.repair(ledger);
        let report = admin.change_ledgers(ledgers, |_| true, &job.copier.meter, repair).await?;
        job.copier.finish(report)
    }
}

impl IntoFuture for Repair {
    type Output = Result<Report>;
    type IntoFuture = BoxFuture<'static, Result<Report>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

struct Job<'a> {
    options: &'a Repair,
    census: Census,
    copier: Copier,
}

impl Job<'_> {
    async fn repair(&self, seen: LedgerMetadata) -> Result<Outcome> {
        let Some(count) = self.census.take(&seen).await?.0 else { return Ok(Outcome::Unchanged) };
        let mend = |store| async move {
            // Somebody else may have repaired the ledger before the lock was free.
            let now = ZooKeeperStore::load(&store, seen.id).await?;
            let count = match now.version == count.ledger.version {
                true => Some(count),
                false => self.census.take(&now.metadata).await?.0,
            };
            match count {
                Some(count) => self.mend(&store, count).await,
                None => Ok(Outcome::Unchanged),
            }
        };
        self.options.admin.locked(seen.id, mend).await
    }

    async fn mend(&self, store: &ZooKeeperStore, count: Shortfall) -> Result<Outcome> {
        let (admin, id) = (&self.options.admin, count.ledger.metadata.id);
        let is_final = |void: &&Void| !(void.is_lost && self.options.accepts_loss);
        // Report lost entries in preference to other failures, because they decide the kind of the
        // call's error.
        let worst = count.voids.iter().filter(is_final).min_by_key(|void| !void.is_lost);
        let mut first_error = worst.map(|void| unreadable(&count, *void.entries.start()));
        first_error = first_error.or_else(|| count.hidden_end());
        let (mut moves, mut has_changed) = (Vec::<&Hole>::new(), false);
        for hole in &count.holes {
            if moves.iter().any(|moved| moved.place == hole.place) {
                continue;
            }
            match self.fill(&count, hole).await {
                Ok(Filling::Done) => has_changed = true,
                Ok(Filling::NothingLeft) => {}
                Ok(Filling::NeedsAnotherBookie) => moves.push(hole),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        let (mut ledger, mut failed) = (count.ledger.clone(), Vec::new());
        for Hole { place, bookie, .. } in moves {
            if place.end.is_none() {
                let bookie = bookie.clone();
                first_error.get_or_insert(AdminError::StillOpen { ledger: id, bookie }.into());
                continue;
            }
            // The ledger must go on naming a bookie that may have the last copy of an entry.
            if place.entries().filter_map(|entry| count.void_at(entry)).any(|it| is_final(&it)) {
                continue;
            }
            let leaving = std::slice::from_ref(bookie);
            let target = (store, &ledger);
            match self.copier.replace(target, *place, leaving, &mut failed, Some(&count)).await {
                Ok(changed) => (ledger, has_changed) = (changed, true),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error.map_or(Ok(()), Err)?;
        let mended: Vec<_> = count.holes.iter().map(|hole| hole.bookie.clone()).collect();
        admin.unmark(id, &mended).await?;
        Ok(if has_changed { Outcome::Changed } else { Outcome::Unchanged })
    }

    /// Copies a hole's entries from other bookies to the bookie that lacks them.
    async fn fill(&self, count: &Shortfall, hole: &Hole) -> Result<Filling> {
        let (admin, ledger, bookie) = (&self.options.admin, &count.ledger.metadata, &hole.bookie);
        let entries = match (&hole.cause, &hole.entries) {
            (BookieError::Gone, _) => return Ok(Filling::NeedsAnotherBookie),
            // A bookie reports an I/O error for a copy that it cannot make sense of.
            (BookieError::Absent | BookieError::Corrupt | BookieError::Failed(_), Some(it)) => it,
            (source, _) => {
                let (bookie, source) = (bookie.clone(), source.clone());
                return Err(Error::Bookie { ledger: ledger.id, bookie, source });
            }
        };
        let part = hole.place.part(entries);
        let Some(first) = part.entries().find(|entry| count.void_at(*entry).is_none()) else {
            return Ok(Filling::NothingLeft);
        };
        match self.copier.copy(&count.ledger, part, bookie, Some(count)).await {
            Err(Error::Bookie { source: BookieError::ReadOnly, .. }) => {
                return Ok(Filling::NeedsAnotherBookie);
            }
            copied => copied?,
        }
        // `SortedLedgerStorage` keeps serving a corrupt copy from its disk until it has flushed the
        // new one. So read one entry back, and replace the bookie if it is still bad.
        let is_served = hole.cause == BookieError::Absent
            || admin.cluster.read_copy(bookie, ledger.id, &ledger.seal(), first).await.is_ok();
        Ok(if is_served { Filling::Done } else { Filling::NeedsAnotherBookie })
    }
}

enum Filling {
    Done,
    /// No other bookie has any of the entries.
    NothingLeft,
    NeedsAnotherBookie,
}

/// The error that a reader would get for an entry of which no copy was found.
fn unreadable(count: &Shortfall, entry: i64) -> Error {
    let lacks = |hole: &&Hole| {
        hole.place.holds(entry) && hole.entries.as_ref().is_some_and(|it| it.contains(&entry))
    };
    let holes = count.holes.iter().filter(lacks);
    let failures = holes.map(|hole| (hole.bookie.clone(), hole.cause.clone())).collect();
    Error::Unreadable { ledger: count.ledger.metadata.id, entry: EntryId::at(entry), failures }
}
