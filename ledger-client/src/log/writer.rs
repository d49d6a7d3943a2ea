//! The handle that appends to a log.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::format::BatchBuilder;
use super::queue::{Admission, Queue, Receipt};
use super::{Log, Position};
use crate::{Error, Result};

/// Appends to a log, until it is closed or another writer is opened.
///
/// Dropping it closes it in the background, after the pending appends.
pub struct LogWriter(pub(super) Arc<Shared>);

/// What the handle and the task behind it tell each other.
pub(super) struct Shared {
    pub(super) log: Log,
    pub(super) state: Mutex<State>,
    /// Tells the task to look at the state.
    pub(super) work: Notify,
    /// Tells callers who wait to look at the state.
    pub(super) changed: Notify,
}

pub(super) struct State {
    pub(super) queue: Queue,
    /// Where the current ledger starts.
    pub(super) rolled_at: u64,
    /// The records before this position have been asked to be in closed ledgers.
    pub(super) roll_at: u64,
    pub(super) is_closing: bool,
    /// Why this writer no longer has the log, once it has heard.
    pub(super) deposed: Option<Error>,
    /// How the task has ended.
    pub(super) outcome: Option<Result<()>>,
}

impl Shared {
    /// Ends all appends and waits. The first call counts.
    pub(super) fn end(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        if state.outcome.is_none() {
            if let Err(error) = &outcome {
                state.queue.fail(error, &self.unwritten(error));
            }
            state.outcome = Some(outcome);
            self.changed.notify_waiters();
        }
    }

    fn unwritten(&self, cause: &Error) -> Error {
        Error::LogWriterStopped {
            path: self.log.path().to_string(),
            cause: Box::new(cause.clone()),
        }
    }

    /// Fails if no more records are taken.
    fn check_open(&self, state: &State) -> Result<()> {
        match &state.outcome {
            Some(Err(cause)) => Err(self.unwritten(cause)),
            _ if state.is_closing => {
                Err(Error::LogWriterClosed { path: self.log.path().to_string() })
            }
            _ => Ok(()),
        }
    }

    async fn wait_for<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits for something that only a running task can bring about.
    async fn wait_until(&self, holds: impl Fn(&State) -> bool) -> Result<()> {
        self.wait_for(|state| if holds(state) { Some(Ok(())) } else { state.outcome.clone() }).await
    }

    fn close(&self) {
        self.state.lock().is_closing = true;
        self.work.notify_one();
        self.changed.notify_waiters();
    }
}

impl LogWriter {
    /// Sends a record now, and returns a future of its position.
    ///
    /// Records get their positions, and succeed, in the order of the calls. A record whose append
    /// has succeeded is in the log exactly once, at that position, until it is truncated. When the
    /// writer has [no room](Self::ready) the record waits its turn instead of being sent.
    ///
    /// # Errors
    ///
    /// After [`Error::RecordTooLarge`], which comes at once and leaves the writer working,
    /// [`Error::LogWriterClosed`] and [`Error::LogWriterStopped`], the record is not in the log.
    /// After any other error the writer has stopped, and only the next one can tell.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future of a record that had room changes nothing: it is written all the same.
    /// A record that still waits is withdrawn, and takes no position.
    pub fn append(&self, record: impl Into<Bytes>) -> AppendRecord {
        AppendRecord(self.admit(record.into()).unwrap_or_else(Progress::Refused))
    }

    fn admit(&self, record: Bytes) -> Result<Progress> {
        let (size, limit) = (record.len(), self.max_record_size());
        if size > limit {
            return Err(Error::RecordTooLarge { path: self.0.log.path().to_string(), size, limit });
        }
        let mut state = self.0.state.lock();
        self.0.check_open(&state)?;
        let could_send = state.queue.can_send();
        let admission = state.queue.push(record);
        let is_news = !could_send && state.queue.can_send();
        drop(state);
        if is_news {
            self.0.work.notify_one();
        }
        Ok(match admission {
            Admission::Accepted(receipt) => Progress::Accepted(receipt),
            Admission::Waiting(key, receipt) => Progress::Waiting(self.0.clone(), key, receipt),
        })
    }

    /// Waits until an append would be sent at once.
    ///
    /// A producer that does not await its appends calls this before each. If it is the only
    /// producer it may drop the futures without losing a record, and [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// [`Error::LogWriterStopped`] or [`Error::LogWriterClosed`], as an append would get.
    pub async fn ready(&self) -> Result<()> {
        let look = |state: &State| match self.0.check_open(state) {
            Ok(()) => state.queue.has_room().then_some(Ok(())),
            refusal => Some(refusal),
        };
        self.0.wait_for(look).await
    }

    /// Waits until every record appended so far is acknowledged, and returns the position after
    /// them. Nothing is held back for it: records leave as soon as they can.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has.
    pub async fn flush(&self) -> Result<Position> {
        let end = self.accepted().await?;
        self.0.wait_until(|state| state.queue.acknowledged() >= end).await?;
        Ok(Position(end))
    }

    /// Closes the ledger that holds the records appended so far, so that they can be
    /// [truncated](Log::truncate), and returns the position after them. An empty ledger stays.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has.
    pub async fn roll(&self) -> Result<Position> {
        self.accepted().await?;
        let end = {
            let mut state = self.0.state.lock();
            state.queue.end_batch();
            state.roll_at = state.queue.next();
            state.roll_at
        };
        self.0.work.notify_one();
        self.0.wait_until(|state| state.rolled_at >= end).await?;
        Ok(Position(end))
    }

    /// Waits until the records appended so far have positions, and returns the next.
    async fn accepted(&self) -> Result<u64> {
        let key = self.0.state.lock().queue.next_key();
        let look = |state: &State| match &state.outcome {
            Some(Err(error)) => Some(Err(error.clone())),
            _ => (!state.queue.has_waiting_before(key)).then(|| Ok(state.queue.next())),
        };
        self.0.wait_for(look).await
    }

    /// Waits for the pending appends, closes the ledger, which shows readers every record, and
    /// applies the retention once more. Calling it again gives the same result.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has. Acknowledged records are safe all the same.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the close goes on if it is dropped.
    pub async fn close(&self) -> Result<()> {
        self.0.close();
        self.closed().await
    }

    /// Waits until the writer has ended, without ending it. A writer that is idle also hears that
    /// it has been replaced, if it can reach ZooKeeper.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, such as [`Error::LogTakenOver`], unless it was closed.
    pub async fn closed(&self) -> Result<()> {
        self.0.wait_for(|state| state.outcome.clone()).await
    }

    /// The position after the last acknowledged record, be that of this writer or an earlier one.
    pub fn end(&self) -> Position {
        Position(self.0.state.lock().queue.acknowledged())
    }

    /// The largest record that an append takes: the largest entry, less 22 bytes.
    pub fn max_record_size(&self) -> usize {
        self.0.log.client.cluster.settings.max_entry_size() - BatchBuilder::OVERHEAD
    }

    /// The log that this writes.
    pub fn log(&self) -> &Log {
        &self.0.log
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for LogWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogWriter").field("path", &self.0.log.path()).finish_non_exhaustive()
    }
}

/// An append that is under way. It resolves to the record's position once that is durable.
#[must_use = "an append that has to wait is withdrawn when its future is dropped"]
pub struct AppendRecord(Progress);

enum Progress {
    Refused(Error),
    Waiting(Arc<Shared>, u64, oneshot::Receiver<Result<Receipt>>),
    Accepted(Receipt),
}

impl Future for AppendRecord {
    type Output = Result<Position>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            self.0 = match &mut self.0 {
                Progress::Refused(error) => return Poll::Ready(Err(error.clone())),
                Progress::Waiting(_, _, receipt) => ready!(receipt.poll_unpin(cx))
                    .unwrap_or(Err(Error::Shutdown))
                    .map_or_else(Progress::Refused, Progress::Accepted),
                Progress::Accepted(Receipt { position, outcome }) => {
                    let outcome = ready!(outcome.poll_unpin(cx)).unwrap_or(Err(Error::Shutdown));
                    return Poll::Ready(outcome.map(|()| Position(*position)));
                }
            };
        }
    }
}

impl Drop for AppendRecord {
    fn drop(&mut self) {
        if let Progress::Waiting(shared, key, _) = &self.0 {
            shared.state.lock().queue.withdraw(*key);
        }
    }
}

impl fmt::Debug for AppendRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppendRecord").finish_non_exhaustive()
    }
}
