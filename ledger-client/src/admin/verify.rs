//! Verification: finding the entries that lack copies or are lost, and the log positions that they
//! hold.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;

use curator_framework::ZPath;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::census::{Census, Depth, Shortfall, ids};
use super::ledgers::Scanned;
use super::logs::{LOGS_AT_ONCE, Owners};
use super::{Admin, Scope};
use crate::log::{Log, Position, Span};
use crate::{BookieError, BookieId, EntryId, Error, LedgerId, LedgerReader, Result};

const LEDGERS_AT_ONCE: usize = 16;

/// A verification to be run. It changes nothing and fences no writer. Await it for a summary, or
/// call [`run`](Self::run) to see each [`Damage`] too.
///
/// It reads every copy and checks its digest, so it takes as long as reading the data from each
/// bookie. An open ledger is checked up to its last confirmed entry.
///
/// ```no_run
/// # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
/// use ledger_client::admin::Scope;
///
/// let summary = bk.admin().verify(Scope::All).run(|damage| println!("{damage}")).await?;
/// println!("{} of {} ledgers have lost entries", summary.lost, summary.ledgers);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "a verification does nothing unless awaited or `run`"]
pub struct Verify {
    admin: Admin,
    scope: Scope,
    pub(super) depth: Depth,
}

/// What a verification has counted. A ledger counts for each kind of damage that it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The ledgers that were looked at.
    pub ledgers: u64,
    /// Their entries.
    pub entries: u64,
    /// Ledgers with [`Harm::Short`].
    pub short: u64,
    /// Ledgers with [`Harm::Unavailable`].
    pub unavailable: u64,
    /// Ledgers with [`Harm::Lost`] or [`Harm::Deleted`].
    pub lost: u64,
    /// Ledgers and logs with [`Harm::Unchecked`].
    pub unchecked: u64,
    /// The ledgers of which the doctor has read only a sample.
    pub(super) sampled: u64,
}

/// One problem with a ledger or a log. It displays as a sentence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Damage {
    /// What is wrong.
    pub harm: Harm,
    /// The ledger, unless this is about a log whose list cannot be read.
    pub ledger: Option<LedgerId>,
    /// The first and the last affected entry. It is `None` if the problem is not about known
    /// entries, as when the end of an open ledger cannot be found.
    pub entries: Option<RangeInclusive<EntryId>>,
    /// How many entries are affected. In a striped ledger that can be fewer than the range has,
    /// because each bookie holds only some of them.
    pub count: u64,
    /// The log that the ledger is part of.
    pub log: Option<ZPath>,
    /// The first position of that log that is affected.
    pub from: Option<Position>,
    /// The position after the last affected one, or `None` if that is not known.
    pub to: Option<Position>,
}

/// The kinds of [`Damage`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Harm {
    /// A bookie that should have the entries does not give them.
    Short {
        /// The bookie.
        bookie: BookieId,
        /// Why it does not give them. Unless this [is a loss](BookieError::is_loss), the bookie may
        /// still have them.
        cause: BookieError,
    },
    /// No copy can be read now, but a bookie that does not answer may have one.
    Unavailable,
    /// No bookie has a sound copy.
    Lost,
    /// A log lists the ledger, and it has been deleted.
    Deleted,
    /// The ledger's metadata, or the log's list, cannot be read.
    Unchecked(Error),
}

impl Admin {
    /// Checks that every entry in `scope` is on each bookie that should have it.
    ///
    /// [`Scope::All`] also lists every znode that this client may read, because only that finds a
    /// log whose ledgers have all been deleted. The other scopes do not.
    pub fn verify(&self, scope: Scope) -> Verify {
        Verify { admin: self.clone(), scope, depth: Depth::Full }
    }
}

impl Verify {
    /// Tells `report` of each damage as it is found, ledger by ledger.
    ///
    /// # Errors
    ///
    /// Finding damage is not an error. The call fails if the scope does not exist, or if ZooKeeper
    /// does not answer.
    pub async fn run(self, mut report: impl FnMut(Damage)) -> Result<Verification> {
        let admin = &self.admin;
        let (ledgers, meter) = admin.scan_scope(&self.scope, "verifying ledgers").await?;
        let (census, owners) = (Census::new(admin, self.depth).await?, Owners::default());
        let (mut summary, mut log_names) = (Verification::default(), BTreeSet::new());
        let check = |scanned| self.check(scanned, &census, &owners);
        let mut checks = ledgers.map_ok(check).try_buffered(LEDGERS_AT_ONCE).boxed();
        while let Some(checked) = checks.try_next().await? {
            meter.advance(1, 0);
            let Some(Checked { entries, log_name, damage }) = checked else { continue };
            (summary.ledgers, summary.entries) = (summary.ledgers + 1, summary.entries + entries);
            log_names.extend(log_name);
            summary.add(&damage);
            damage.into_iter().for_each(&mut report);
        }
        let logs = match &self.scope {
            Scope::All if self.depth == Depth::Glance => {
                stream::iter(admin.logs_named(log_names).await?).map(Ok).boxed()
            }
            // Search ZooKeeper for logs. A log whose ledgers have all been deleted cannot be found
            // through ledger metadata.
            Scope::All => admin.client().logs("/").boxed(),
            Scope::Log(path) => stream::iter([admin.client().log(path)]).boxed(),
            Scope::Ledger(_) | Scope::Bookie(_) => stream::empty().boxed(),
        };
        let mut checks = logs.map_ok(|log| self.check_log(log)).try_buffered(LOGS_AT_ONCE).boxed();
        while let Some(damage) = checks.try_next().await? {
            for damage in damage {
                summary.add(std::slice::from_ref(&damage));
                report(damage);
            }
        }
        Ok(Verification { sampled: census.sampled(), ..summary })
    }

    /// `None` for a ledger that has been deleted since it was listed.
    async fn check(
        &self,
        (id, record): Scanned,
        census: &Census,
        owners: &Owners,
    ) -> Result<Option<Checked>> {
        let check = async {
            let record = record?.ok_or(Error::NoSuchLedger { ledger: id })?;
            let (count, entries) = census.take(&record).await?;
            let damage = match count {
                Some(count) => self.describe(count, owners).await,
                None => Vec::new(),
            };
            Ok::<_, Error>(Checked { entries, log_name: record.log_name(), damage })
        };
        match check.await {
            Err(Error::NoSuchLedger { .. }) => Ok(None),
            Err(error) if !error.is_transient() => {
                let damage = vec![Damage::new(Harm::Unchecked(error), Some(id))];
                Ok(Some(Checked { entries: 0, log_name: None, damage }))
            }
            checked => checked.map(Some),
        }
    }

    async fn describe(&self, count: Shortfall, owners: &Owners) -> Vec<Damage> {
        let metadata = &count.ledger.metadata;
        let new = |harm, entries: Option<&RangeInclusive<i64>>, count| Damage {
            entries: entries.map(ids),
            count,
            ..Damage::new(harm, Some(metadata.id))
        };
        let mut damage = Vec::new();
        for hole in &count.holes {
            let harm = Harm::Short { bookie: hole.bookie.clone(), cause: hole.cause.clone() };
            damage.push(new(harm, hole.entries.as_ref(), hole.count));
        }
        for void in &count.voids {
            let harm = if void.is_lost { Harm::Lost } else { Harm::Unavailable };
            let entries = (void.entries.end() - void.entries.start() + 1).cast_unsigned();
            damage.push(new(harm, Some(&void.entries), entries));
        }
        if let Some(error) = count.hidden_end() {
            damage.push(new(if error.is_lost() { Harm::Lost } else { Harm::Unavailable }, None, 0));
        }
        // If the log's list cannot be read, report the damage without positions. The unreadable
        // list is reported separately.
        let Ok(Some((log, span))) = owners.of(&self.admin, metadata).await else { return damage };
        let reader =
            LedgerReader::new(self.admin.cluster.clone(), count.ledger.clone(), count.last);
        let mut placed = Vec::with_capacity(damage.len());
        for damage in damage {
            let next = EntryId::at(count.last + 1);
            let entries = damage.entries.clone().or(damage.is_about_end().then_some(next..=next));
            let span = match &entries {
                Some(entries) if self.depth != Depth::Glance => {
                    let is_readable = |entry: EntryId| {
                        entry.wire() <= count.last && count.void_at(entry.wire()).is_none()
                    };
                    Some(span.narrow(&reader, entries, is_readable).await)
                }
                Some(_) => Some(span),
                None => None,
            };
            placed.push(damage.in_log(&log, span));
        }
        placed
    }

    async fn check_log(&self, log: Log) -> Result<Vec<Damage>> {
        match self.deleted_from(&log).await {
            Err(error) if !error.is_transient() => {
                Ok(vec![Damage::new(Harm::Unchecked(error), None).in_log(&log, None)])
            }
            damage => damage,
        }
    }

    /// The ledgers that a log lists and that do not exist.
    async fn deleted_from(&self, log: &Log) -> Result<Vec<Damage>> {
        let listed = stream::iter(log.spans().await?.into_keys().map(Ok)).boxed();
        let (mut records, mut missing) = (self.admin.scan_ids(listed), Vec::new());
        while let Some((id, record)) = records.try_next().await? {
            missing.extend(matches!(record, Ok(None)).then_some(id));
        }
        if missing.is_empty() {
            return Ok(Vec::new());
        }
        // A truncation removes a ledger from the list before it deletes the ledger. So a missing
        // ledger is damage only if a fresh list still has it.
        let spans = log.spans().await?;
        let describe =
            |id| Some(Damage::new(Harm::Deleted, Some(id)).in_log(log, Some(*spans.get(&id)?)));
        Ok(missing.into_iter().filter_map(describe).collect())
    }
}

impl IntoFuture for Verify {
    type Output = Result<Verification>;
    type IntoFuture = BoxFuture<'static, Result<Verification>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run(drop).boxed()
    }
}

struct Checked {
    entries: u64,
    log_name: Option<ZPath>,
    damage: Vec<Damage>,
}

impl Verification {
    /// Whether no damage was found.
    pub fn is_sound(&self) -> bool {
        self.short + self.unavailable + self.lost + self.unchecked == 0
    }

    fn add(&mut self, of_one_ledger: &[Damage]) {
        let has =
            |test: fn(&Harm) -> bool| u64::from(of_one_ledger.iter().any(|it| test(&it.harm)));
        self.short += has(|harm| matches!(harm, Harm::Short { .. }));
        self.unavailable += has(|harm| matches!(harm, Harm::Unavailable));
        self.lost += has(|harm| matches!(harm, Harm::Lost | Harm::Deleted));
        self.unchecked += has(|harm| matches!(harm, Harm::Unchecked(_)));
    }
}

impl Harm {
    /// A stable name for scripts: `missing`, `corrupt`, `gone` or `unanswered` for one bookie's
    /// copies, and otherwise `unavailable`, `lost`, `deleted` or `unchecked`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Short { cause: BookieError::Absent, .. } => "missing",
            Self::Short { cause: BookieError::Corrupt, .. } => "corrupt",
            Self::Short { cause: BookieError::Gone, .. } => "gone",
            Self::Short { .. } => "unanswered",
            Self::Unavailable => "unavailable",
            Self::Lost => "lost",
            Self::Deleted => "deleted",
            Self::Unchecked(_) => "unchecked",
        }
    }
}

impl Damage {
    fn new(harm: Harm, ledger: Option<LedgerId>) -> Self {
        Self { harm, ledger, entries: None, count: 0, log: None, from: None, to: None }
    }

    fn is_about_end(&self) -> bool {
        self.entries.is_none() && matches!(self.harm, Harm::Lost | Harm::Unavailable)
    }

    fn in_log(self, log: &Log, span: Option<Span>) -> Self {
        let (from, to) = (span.map(|span| span.start), span.and_then(|span| span.end));
        Self { log: Some(log.path().clone()), from, to, ..self }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::from_iter(self.ledger.map(|ledger| format!("ledger {ledger}")));
        parts.extend(self.entries.as_ref().map(|entries| match self.count {
            1 => format!("entry {}", entries.start()),
            count => format!("{count} entries from {} to {}", entries.start(), entries.end()),
        }));
        parts.extend(self.log.as_ref().map(|log| format!("log {log}")));
        parts.extend(self.from.map(|from| match self.to {
            Some(to) if to <= from => "no records".into(),
            Some(to) if to == from.next() => format!("position {from}"),
            Some(to) => format!("positions {from} to {}", to.0 - 1),
            None => format!("positions from {from} on"),
        }));
        write!(f, "{}: ", parts.join(", "))?;
        match &self.harm {
            Harm::Short { bookie, cause } => match cause {
                BookieError::Absent => write!(f, "not on bookie {bookie}"),
                BookieError::Corrupt => write!(f, "corrupt on bookie {bookie}"),
                BookieError::Gone => write!(f, "bookie {bookie} no longer exists"),
                cause => write!(f, "no answer from bookie {bookie} ({cause})"),
            },
            _ if self.is_about_end() => {
                f.write_str("it is open, and too few of its bookies answer to find its end")
            }
            Harm::Unavailable => f.write_str("no bookie that answers has a copy"),
            Harm::Lost => f.write_str("no bookie has a sound copy"),
            Harm::Deleted => f.write_str("the ledger has been deleted"),
            Harm::Unchecked(error) => error.fmt(f),
        }
    }
}
