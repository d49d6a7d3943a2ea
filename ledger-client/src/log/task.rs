//! The task behind a log's writer: it feeds one ledger after another, listens for a successor,
//! and applies the retention. It ends when the writer has been closed or has stopped.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::changes::{Claim, Written};
use super::index::Index;
use super::open::Settings;
use super::queue::Queue;
use super::writer::{Shared, State};
use super::{LogWriter, RETRY_DELAY, Retention, format};
use crate::{Append, Error, LedgerClient, LedgerWriter, Result};

/// The size at which a batch is full. A larger record gets an entry to itself.
const BATCH_BYTES: u64 = 64 << 10;

/// How long after a failure something that nobody waits for is tried again. Each try costs commits.
const IDLE_RETRY: Duration = Duration::from_secs(5);

pub(super) fn start(
    index: Index,
    claim: Claim,
    ledger: LedgerWriter,
    settings: Settings,
) -> LogWriter {
    let (log, position) = (index.log.clone(), index.head.end().position);
    let cluster = log.client.cluster.clone();
    let batch_bytes = BATCH_BYTES.min(settings.roll_bytes) as usize;
    let batch_bytes = batch_bytes.min(cluster.settings.max_entry_size());
    let state = Mutex::new(State {
        queue: Queue::new(position, batch_bytes, settings.max_pending_bytes),
        rolled_at: position,
        roll_at: position,
        is_closing: false,
        deposed: None,
        outcome: None,
    });
    let shared = Arc::new(Shared { log, state, work: Notify::new(), changed: Notify::new() });
    let task = Task { shared: shared.clone(), index, claim, settings, failing_since: None };
    cluster.runtime.spawn(task.run(ledger));
    LogWriter(shared)
}

struct Task {
    shared: Arc<Shared>,
    index: Index,
    claim: Claim,
    settings: Settings,
    /// The first failure that somebody has waited through since the last acknowledgement.
    failing_since: Option<Instant>,
}

/// The ledger that is being written.
struct Current {
    ledger: LedgerWriter,
    /// They are kept until the ledger is closed: dropping one could withdraw its entry.
    unacknowledged: VecDeque<Append>,
    acknowledged: u64,
    /// The time in the last acknowledged entry.
    time: u64,
    /// When ZooKeeper was last asked and still had the ledger.
    verified: u64,
}

impl Current {
    fn new(ledger: LedgerWriter) -> Self {
        let verified = ledger.metadata().created.unwrap_or(0).cast_unsigned();
        Self { ledger, unacknowledged: VecDeque::new(), acknowledged: 0, time: 0, verified }
    }

    /// Checks that an acknowledgement that has just come can be believed.
    ///
    /// Bookies forget the fence of a deleted ledger: at once before 4.17.2, and since then when
    /// they restart (BookKeeper #4462). A busy writer meets the fence long before that. One that
    /// was idle or paused may have missed it, and its successor's truncation too, and must see
    /// that the ledger still exists. The wall clock also counts the time of a suspended machine.
    async fn verify(&mut self, client: &LedgerClient) -> Result<()> {
        let (now, patience) = (format::now(), client.cluster.settings.request_timeout);
        if now.abs_diff(self.verified.max(self.time)) > format::millis(patience) {
            client.ledger_metadata(self.ledger.id()).await?;
            self.verified = now;
        }
        Ok(())
    }
}

impl Task {
    async fn run(mut self, ledger: LedgerWriter) {
        let (shared, claim, rolled) = (self.shared.clone(), self.claim.clone(), Notify::new());
        let (watched, mut trimmed) = (self.index.clone(), self.index.clone());
        let retention = self.settings.retention;
        let outcome = tokio::select! {
            outcome = self.write(ledger, &rolled) => outcome,
            never = listen(&shared, watched, &claim) => match never {},
            never = keep_tidy(&mut trimmed, &claim, retention, &rolled) => match never {},
        };
        match outcome {
            Ok(()) => {
                tidy(&mut trimmed, List::Outdated, &claim, retention).await;
                shared.end(Ok(()));
            }
            Err(error) => {
                let error = explain(&mut self.index, &claim, error).await;
                tracing::warn!(path = %shared.log.path(), %error, "the log's writer has stopped");
                shared.end(Err(error));
            }
        }
    }

    async fn write(&mut self, mut ledger: LedgerWriter, rolled: &Notify) -> Result<()> {
        let quorum = ledger.metadata().quorum();
        loop {
            let mut current = Current::new(ledger);
            let failure = self.feed(&mut current).await.err();
            let written = loop {
                match self.settle(&mut current).await {
                    Ok(written) => break Some(written),
                    Err(error) => self.endure(error).await?,
                }
            };
            if let Some(error) = failure {
                self.endure(error).await?;
            }
            ledger = loop {
                self.shared.state.lock().deposed.clone().map_or(Ok(()), Err)?;
                let attempt = if is_finished(&self.shared.state.lock()) {
                    self.index.finish(&self.claim, written).await.map(|()| None)
                } else {
                    self.index.roll(&self.claim, written, quorum).await.map(Some)
                };
                match attempt {
                    Ok(Some(ledger)) => break ledger,
                    Ok(None) => return Ok(()),
                    Err(error) => {
                        // The old ledger may be among the closed ones all the same.
                        rolled.notify_one();
                        self.endure(error).await?;
                    }
                }
            };
            metrics::counter!("ledger_log_rolls_total").increment(1);
            let mut state = self.shared.state.lock();
            state.rolled_at = state.queue.acknowledged();
            if state.queue.is_empty() {
                self.failing_since = None;
            }
            self.shared.changed.notify_waiters();
            rolled.notify_one();
        }
    }

    /// Appends to a ledger until it fails, or should end and has acknowledged everything.
    async fn feed(&mut self, current: &mut Current) -> Result<()> {
        let Settings { roll_bytes, roll_age, .. } = self.settings;
        let (mut bytes, mut is_old) = (0, false);
        // An empty ledger does not age, or an idle log would grow for ever.
        let mut aged = pin!(OptionFuture::from(None));
        loop {
            let (should_end, entry) = {
                let mut state = self.shared.state.lock();
                let should_end = bytes >= roll_bytes
                    || is_old
                    || (state.rolled_at < state.roll_at && state.roll_at <= state.queue.sent_end())
                    || state.deposed.is_some()
                    || is_finished(&state);
                (should_end, if should_end { None } else { state.queue.send() })
            };
            if let Some(entry) = entry {
                if bytes == 0 {
                    aged.set(Some(sleep(roll_age)).into());
                }
                bytes += entry.len() as u64;
                current.unacknowledged.push_back(current.ledger.append(entry));
                continue;
            }
            if should_end && current.unacknowledged.is_empty() {
                return Ok(());
            }
            tokio::select! {
                Some(appended) = OptionFuture::from(current.unacknowledged.front_mut()) => {
                    appended?;
                    current.verify(&self.index.log.client).await?;
                    self.acknowledge(current);
                }
                Some(()) = &mut aged, if !is_old => is_old = true,
                () = self.shared.work.notified() => {}
            }
        }
    }

    fn acknowledge(&mut self, current: &mut Current) {
        let batch = self.shared.state.lock().queue.acknowledge();
        current.unacknowledged.pop_front();
        current.acknowledged += 1;
        current.time = batch.time;
        self.failing_since = None;
        // The callers may have dropped their futures.
        let _ = batch.done.send(Ok(()));
        self.shared.changed.notify_waiters();
    }

    /// Closes the ledger, or learns where another client has closed it. That end decides the fate
    /// of each entry whose append failed: it is in the log, or can be sent again with no duplicate.
    async fn settle(&mut self, current: &mut Current) -> Result<Written> {
        let id = current.ledger.id();
        let closed = match current.ledger.close().await {
            Ok(closed) => closed,
            Err(_) => self.index.log.client.open_ledger(id).recover().await?.metadata(),
        };
        let entries = closed.last_entry().map_or(0, |last| last.0 + 1);
        let sent = current.acknowledged + current.unacknowledged.len() as u64;
        if !(current.acknowledged..=sent).contains(&entries) {
            let reason = format!(
                "it was closed with {entries} entries, but {} were acknowledged and {sent} sent",
                current.acknowledged
            );
            return Err(Error::BadMetadata { path: format!("ledger {id}"), reason });
        }
        while current.acknowledged < entries {
            self.acknowledge(current);
        }
        let mut state = self.shared.state.lock();
        state.queue.rewind();
        let (position, length) = (state.queue.acknowledged(), closed.length().unwrap_or(0));
        Ok((id, self.index.head.end().advanced(position, length, current.time)))
    }

    /// Returns when it is time to try again, or with the error if the writer has to stop.
    async fn endure(&mut self, error: Error) -> Result<()> {
        if !may_pass(&error) {
            return Err(error);
        }
        let is_awaited = {
            let state = self.shared.state.lock();
            state.deposed.clone().map_or(Ok(()), Err)?;
            !state.queue.is_empty() || state.is_closing || state.rolled_at < state.roll_at
        };
        tracing::warn!(path = %self.index.log.path(), %error, "the log needs a new ledger");
        match self.failing_since {
            None if is_awaited => self.failing_since = Some(Instant::now()),
            None => _ = timeout(IDLE_RETRY, self.shared.work.notified()).await,
            Some(since) if since.elapsed() >= self.settings.retry_for => return Err(error),
            Some(_) => sleep(RETRY_DELAY).await,
        }
        Ok(())
    }
}

impl Drop for Task {
    /// Nobody must be left waiting if the runtime drops the task.
    fn drop(&mut self) {
        self.shared.end(Err(Error::Shutdown));
    }
}

fn is_finished(state: &State) -> bool {
    state.is_closing && state.queue.is_empty()
}

/// Whether time or another ledger may cure a failure. A fence alone is no takeover: autorecovery
/// also fences ledgers that have lost a bookie. The list tells the two apart.
fn may_pass(error: &Error) -> bool {
    match error.reason() {
        Error::Fenced { .. }
        | Error::NotEnoughBookies(_)
        | Error::TooFewAnswers { .. }
        | Error::Unreadable { .. } => true,
        other => other.is_transient(),
    }
}

/// Names the takeover or deletion, if that is why a writer's ledger was fenced or is gone.
pub(super) async fn explain(index: &mut Index, claim: &Claim, error: Error) -> Error {
    if !matches!(error.reason(), Error::NoSuchLedger { .. } | Error::Fenced { .. }) {
        return error;
    }
    match index.reload().await.and_then(|()| index.check(claim)) {
        Err(cause @ (Error::LogTakenOver { .. } | Error::NoSuchLog { .. })) => cause,
        _ => error,
    }
}

/// Tells the writer when it no longer has the log, which an idle one would not notice.
async fn listen(shared: &Shared, mut index: Index, claim: &Claim) -> Infallible {
    let cause = loop {
        match watch_claim(&mut index, claim).await {
            Err(error) if !error.is_transient() => break error,
            _ => sleep(RETRY_DELAY).await,
        }
    };
    shared.state.lock().deposed = Some(cause);
    shared.work.notify_one();
    pending().await
}

async fn watch_claim(index: &mut Index, claim: &Claim) -> Result<()> {
    let mut changes = index.watch().await?;
    loop {
        index.reload().await?;
        index.check(claim)?;
        if changes.next().await.is_none() {
            return Ok(());
        }
    }
}

/// Whether an index has every ledger that the writer has closed. It may lack others' truncations: a
/// change to an older list fails and reloads it.
#[derive(Clone, Copy)]
enum List {
    Complete,
    Outdated,
}

async fn keep_tidy(
    index: &mut Index,
    claim: &Claim,
    retention: Retention,
    rolled: &Notify,
) -> Infallible {
    let mut list = List::Outdated;
    loop {
        let is_tidy = tidy(index, list, claim, retention).await;
        let pause = if is_tidy { retention.period() } else { IDLE_RETRY };
        let has_rolled = timeout(pause, rolled.notified()).await.is_ok();
        list = if has_rolled || !is_tidy { List::Outdated } else { List::Complete };
    }
}

/// Applies the retention, and deletes what an interrupted truncation has left. Returns whether
/// there is nothing more to do.
async fn tidy(index: &mut Index, list: List, claim: &Claim, retention: Retention) -> bool {
    let apply = async {
        if let List::Outdated = list {
            index.reload().await?;
        }
        retention.apply(index, Some(claim)).await
    };
    match apply.await {
        Ok(()) | Err(Error::LogTakenOver { .. } | Error::NoSuchLog { .. }) => true,
        Err(error) => {
            tracing::warn!(path = %index.log.path(), %error, "cannot delete the log's old ledgers");
            false
        }
    }
}
