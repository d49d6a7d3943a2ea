//! Reading a log across its ledgers.

use std::sync::Arc;
use std::time::Duration;

use curator_framework::{Deadline, Outage};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::last_stored;
use crate::ledger::cluster::Cluster;
use crate::{BookieError, Entries, Entry, EntryId, Error, LedgerReader, Result};

/// How long a read waits for a writer to confirm entries that are on the bookies. One that is alive
/// takes milliseconds.
const CONFIRMATION_WAIT: Duration = Duration::from_secs(2);

/// How far a reader goes in the log's open ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// To the last entry that is confirmed.
    Confirmed,
    /// To the last entry that is on the bookies, as far as its writer confirms that shortly. This
    /// takes in all that was acknowledged before the read began.
    Acknowledged,
    /// To the last entry that is on the bookies, confirmed or not.
    Stored,
    /// To its end, and on through later ledgers. It waits out outages.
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
    /// It is also called in the middle of a ledger, after a failure. Whatever has been decoded but
    /// not returned must then be forgotten.
    fn locate(&mut self) -> impl Future<Output = Result<Option<(LedgerReader, EntryId)>>> + Send;

    /// The last entry that is worth waiting for in that ledger, which is open and whose bookies have
    /// those up to `stored`. It is lower if the ledger ends with [fillers](super::Segment::filler).
    fn last_wanted(
        &mut self,
        _ledger: &LedgerReader,
        stored: i64,
    ) -> impl Future<Output = Result<i64>> + Send {
        std::future::ready(Ok(stored))
    }

    /// Takes the next entry of that ledger. One that is not confirmed may be dropped by recovery.
    fn decode(&mut self, entry: Entry, is_confirmed: bool) -> Result<Option<Self::Output>>;

    /// Notes that the ledger is closed, and has been read to its end.
    fn leave(&mut self) -> Result<()>;

    /// Waits until the list differs from the one in which `locate` found nothing more.
    fn wait(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Judges the failure to read the ledger. `Ok` means that `locate` should be asked again, as
    /// when the ledger has been dropped from the log.
    fn excuse(&mut self, error: Error) -> impl Future<Output = Result<()>> + Send;

    /// Ends a reader that has reached the end of the log without being done. `may_hold_more` says
    /// that the bookies have further entries, which their writer has not confirmed.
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
    /// The last entry on the bookies, if the ledger was open and this is no tail.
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
                Err(error) => return self.source.excuse(error).await,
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
                    // Recovery has dropped the last entries. Those that it has kept are still due.
                    true => scan.go_on(stored, self.reach, &self.cluster).await,
                    // A later entry has reached the bookies and this one has not, so neither was
                    // acknowledged.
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
                self.source.excuse(error).await?;
            }
        }
        Ok(None)
    }
}

impl Scan {
    /// Decides what follows once the entries that were known to be confirmed have been read, in an
    /// open ledger whose bookies have those up to `stored`. `None` means that this scan goes on.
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

/// The entries from `first` to `last` that are known to be confirmed. Nobody is asked for more.
fn read_confirmed(ledger: &LedgerReader, first: i64, last: i64) -> Entries {
    let end = ledger.last_add_confirmed().map_or(-1, EntryId::wire).min(last) + 1;
    ledger.read(EntryId::at(first.min(end))..EntryId::at(end))
}

/// Whether the error can come from servers that are out of reach for a while.
fn is_outage(error: &Error) -> bool {
    use BookieError::{Disconnected, Overloaded, Timeout, Unreachable};
    match error.reason() {
        Error::Unreadable { failures, .. } | Error::TooFewAnswers { failures, .. } => (failures
            .iter())
        .any(|(_, why)| matches!(why, Timeout | Unreachable(_) | Disconnected(_) | Overloaded)),
        other => other.is_transient(),
    }
}
