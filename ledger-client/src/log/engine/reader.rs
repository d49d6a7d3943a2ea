//! Reading a log across its ledgers.

use std::sync::Arc;
use std::time::Duration;

use curator_framework::{Deadline, Outage};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::last_stored;
use crate::ledger::cluster::Cluster;
use crate::{Entries, Entry, EntryId, Error, LedgerReader, Result};

/// How long a read waits for the writer to confirm entries that are already on the bookies. A live
/// writer does that within milliseconds.
const CONFIRMATION_WAIT: Duration = Duration::from_secs(2);

/// How far a reader goes in the log's open ledger.
///
/// An entry is *acknowledged* when its append has succeeded. It is *confirmed* a little later, when
/// the writer has told the bookies so. Readers can only see what is confirmed or stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// To the last entry that is confirmed.
    Confirmed,
    /// To the last entry on the bookies, provided that the writer confirms it soon. This includes
    /// every entry that was acknowledged before the read began.
    Acknowledged,
    /// To the last entry that is on the bookies, confirmed or not.
    Stored,
    /// To the ledger's end, and on through later ledgers. The reader waits through outages.
    Tail,
}

/// One reader's place in its log's list of ledgers, and its decoder.
pub(crate) trait Source: Send + 'static {
    /// What an entry holds for the reader, such as a run of records.
    type Output: Send + 'static;

    /// Whether the reader has had all that it asked for.
    fn is_done(&self) -> bool;

    /// The ledger and the entry at which to go on, or `None` if the list has nothing more.
    ///
    /// After a failure, this is also called in the middle of a ledger. The source must then discard
    /// whatever it has decoded but not returned.
    fn locate(&mut self) -> impl Future<Output = Result<Option<(LedgerReader, EntryId)>>> + Send;

    /// The last entry worth waiting for in an open ledger whose bookies hold entries up to
    /// `stored`. It is lower than `stored` if the ledger ends with
    /// [fillers](super::Segment::filler).
    fn last_wanted(
        &mut self,
        _ledger: &LedgerReader,
        stored: i64,
    ) -> impl Future<Output = Result<i64>> + Send {
        std::future::ready(Ok(stored))
    }

    /// Decodes the ledger's next entry. If the entry is not confirmed, a recovery may still drop
    /// it.
    fn decode(&mut self, entry: Entry, is_confirmed: bool) -> Result<Option<Self::Output>>;

    /// Reports that the ledger is closed, and has been read to its end.
    fn leave(&mut self) -> Result<()>;

    /// Waits for the list of ledgers to change, after `locate` has returned `None`.
    fn wait(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Decides what a failure to read the ledger means. `Ok` tells the engine to call `locate`
    /// again, for example because a truncation has removed the ledger.
    fn handle_failure(&mut self, error: Error) -> impl Future<Output = Result<()>> + Send;

    /// The result of a reader that reaches the end of the log before it is done. `may_hold_more` is
    /// true if the bookies hold further entries that the writer has not confirmed.
    fn end(&self, may_hold_more: bool) -> Result<()>;
}

/// What `source` decodes, in order. The stream ends after its first error.
pub(crate) fn read<S: Source>(
    cluster: Arc<Cluster>,
    source: S,
    reach: Reach,
) -> BoxStream<'static, Result<S::Output>> {
    let outage = cluster.zk.outage();
    let reader = Box::new(Reader { cluster, source, reach, outage, state: State::Between });
    let step = |mut reader: Box<Reader<S>>| async move {
        Ok(reader.next().await?.map(|output| (output, reader)))
    };
    stream::try_unfold(reader, step).boxed()
}

/// Reads one ledger after another, and passes their entries to a [`Source`].
///
/// # States
///
/// - `Between`: the reader asks the source for the next ledger. If there is none, a tail waits for
///   the list to change, and any other reader goes to `Ended`.
/// - `Reading`: the reader decodes the entries of one ledger. At the end of a closed ledger it goes
///   back to `Between`. In an open ledger a tail waits for more entries, and any other reader goes
///   as far as its [`Reach`] says and then to `Ended`.
/// - `Ended`: the source decides whether stopping here is a success or an error.
///
/// A failure in `Reading` leads back to `Between`, unless the source makes it fatal. A tail also
/// goes back to `Between` after an outage, with a pause.
///
/// # Invariants
///
/// - Only the source knows the reader's position. So the reader can drop a ledger at any point and
///   ask the source where to resume, without losing or repeating a record.
/// - Entries that are not confirmed are read only under [`Reach::Stored`].
/// - The reader never fences a ledger or changes metadata, though a source may.
struct Reader<S> {
    cluster: Arc<Cluster>,
    source: S,
    reach: Reach,
    outage: Outage,
    state: State,
}

enum State {
    /// About to ask for the next ledger.
    Between,
    Reading(Scan),
    Ended {
        may_hold_more: bool,
    },
}

struct Scan {
    ledger: LedgerReader,
    entries: Entries,
    is_confirmed: bool,
    /// The id of the next entry.
    next: i64,
    /// The last entry on the bookies. `None` for a closed ledger and for a tail, where `entries`
    /// runs to the ledger's end.
    stored: Option<i64>,
}

impl<S: Source> Reader<S> {
    async fn next(&mut self) -> Result<Option<S::Output>> {
        while !self.source.is_done() {
            let step = match self.state {
                State::Between => self.enter().await.map(|()| None),
                State::Reading(_) => self.read().await,
                State::Ended { may_hold_more } => {
                    return self.source.end(may_hold_more).map(|()| None);
                }
            };
            match step {
                Ok(None) => {}
                Err(error) if self.reach == Reach::Tail && is_outage(&error) => {
                    tracing::debug!(%error, "the tail of a log will try again");
                    self.state = State::Between;
                    self.outage.pause().await?;
                }
                outcome => return outcome,
            }
        }
        Ok(None)
    }

    async fn enter(&mut self) -> Result<()> {
        let Some((ledger, first)) = self.source.locate().await? else {
            if self.reach == Reach::Tail {
                return self.source.wait().await;
            }
            self.state = State::Ended { may_hold_more: false };
            return Ok(());
        };
        let (entries, stored) = match self.reach {
            Reach::Tail => (ledger.tail(first), None),
            _ if ledger.metadata().is_closed() => (ledger.read(first..), None),
            _ => match self.last_wanted(&ledger).await {
                Ok(stored) => (read_confirmed(&ledger, first.wire(), stored), Some(stored)),
                Err(error) => return self.source.handle_failure(error).await,
            },
        };
        let next = first.wire();
        self.state = State::Reading(Scan { ledger, entries, is_confirmed: true, next, stored });
        Ok(())
    }

    async fn last_wanted(&mut self, ledger: &LedgerReader) -> Result<i64> {
        let stored = last_stored(&self.cluster, ledger).await?;
        self.source.last_wanted(ledger, stored).await
    }

    async fn read(&mut self) -> Result<Option<S::Output>> {
        let State::Reading(scan) = &mut self.state else { return Ok(None) };
        let next = match (scan.entries.try_next().await, scan.stored) {
            (Ok(Some(entry)), _) => {
                scan.next += 1;
                return self.source.decode(entry, scan.is_confirmed);
            }
            (Ok(None), None) => {
                self.source.leave()?;
                Ok(Some(State::Between))
            }
            (Ok(None), Some(stored)) => scan.go_on(stored, self.reach, &self.cluster).await,
            (Err(Error::NoSuchEntry { .. }), Some(stored)) if !scan.is_confirmed => {
                match scan.ledger.metadata().is_closed() {
                    // A recovery has closed the ledger without its last entries. The entries that
                    // it kept must still be read.
                    true => scan.go_on(stored, self.reach, &self.cluster).await,
                    // The bookies have a later entry but not this one. Entries are acknowledged in
                    // order, so neither was acknowledged.
                    false => Ok(Some(State::Ended { may_hold_more: false })),
                }
            }
            (Err(error), _) => Err(error),
        };
        match next {
            Ok(Some(state)) => self.state = state,
            Ok(None) => {}
            Err(error) => {
                self.state = State::Between;
                self.source.handle_failure(error).await?;
            }
        }
        Ok(None)
    }
}

impl Scan {
    /// Decides what to do after the entries known to be confirmed, in an open ledger whose bookies
    /// hold entries up to `stored`. `None` means that this scan has more entries to read.
    async fn go_on(
        &mut self,
        stored: i64,
        reach: Reach,
        cluster: &Cluster,
    ) -> Result<Option<State>> {
        let mut outage = cluster.zk.outage();
        let deadline = Deadline::after(CONFIRMATION_WAIT);
        loop {
            let stored = self.ledger.metadata().end().map_or(stored, |end| end.min(stored));
            if self.next > stored {
                return Ok(Some(State::Ended { may_hold_more: false }));
            }
            if self.ledger.last_add_confirmed().is_some_and(|last| last.wire() >= self.next) {
                self.entries = read_confirmed(&self.ledger, self.next, stored);
                self.is_confirmed = true;
                return Ok(None);
            }
            if reach == Reach::Stored {
                let range = EntryId::at(self.next)..=EntryId::at(stored);
                (self.entries, self.is_confirmed) = (self.ledger.read_unconfirmed(range), false);
                return Ok(None);
            }
            if reach == Reach::Confirmed || deadline.has_passed() {
                return Ok(Some(State::Ended { may_hold_more: true }));
            }
            outage.pause().await?;
            self.ledger.read_last_add_confirmed().await?;
        }
    }
}

/// The entries from `first` to `last` that are already known to be confirmed. This does not ask the
/// bookies for a newer last add confirmed.
fn read_confirmed(ledger: &LedgerReader, first: i64, last: i64) -> Entries {
    let end = ledger.last_add_confirmed().map_or(-1, EntryId::wire).min(last) + 1;
    ledger.read(EntryId::at(first.min(end))..EntryId::at(end))
}

/// Whether the error can come from servers that are out of reach for a while.
fn is_outage(error: &Error) -> bool {
    match error.reason() {
        Error::Unreadable { failures, .. } | Error::TooFewAnswers { failures, .. } => {
            (failures.iter()).any(|(_, why)| why.is_outage())
        }
        other => other.is_transient(),
    }
}
