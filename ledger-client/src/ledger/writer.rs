//! The handles that append to a ledger, and the task behind them.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use curator_framework::host;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use crate::ledger::cluster::Cluster;
use crate::ledger::driver::Driver;
use crate::metadata::Versioned;
use crate::replication::{Durability, World, Writer};
use crate::{EntryId, Error, LedgerId, LedgerMetadata, LedgerReader, Result};

type Ticket = oneshot::Sender<Result<i64>>;

/// Appends to a ledger, numbering the entries itself. A ledger has one writer in its life.
///
/// ```no_run
/// # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
/// let writer = bk.create_ledger().quorum(3, 2, 2).await?;
/// let first = writer.append("sent now");
/// let second = writer.append("sent behind it, without waiting");
/// assert!(first.await? < second.await?);
/// writer.close().await?;
/// # Ok(()) }
/// ```
///
/// The methods that it shares with [`AdvancedWriter`] are those of [`WriteHandle`].
#[derive(Debug)]
#[doc(alias = "LedgerHandle")]
pub struct LedgerWriter(pub(crate) WriteHandle);

impl LedgerWriter {
    /// Sends an entry now, and returns a future of its id.
    ///
    /// Entries get their ids, and succeed, in the order of the calls. An append that has
    /// succeeded is on an ack quorum of bookies and survives any recovery. When the writer has
    /// [no room](WriteHandle::ready) the entry waits its turn instead of being sent.
    ///
    /// # Errors
    ///
    /// If [`Error::may_have_written`], the writer has stopped, and only the end of the closed
    /// ledger can tell whether the entry is in it. Otherwise the entry was never sent.
    ///
    /// After [`Error::EntryTooLarge`] the writer carries on only if this future has returned the
    /// error before the next append, force or close. So no entry is ever skipped unnoticed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing: the entry is written, or the writer stops. If entries
    /// whose futures were dropped pile up beyond
    /// [`max_backlog_bytes`](crate::LedgerClientBuilder::max_backlog_bytes), the writer stops.
    pub fn append(&self, payload: impl Into<Bytes>) -> Append {
        self.0.append(None, payload.into())
    }
}

/// Appends to a ledger under entry ids that the caller chooses.
///
/// The methods that it shares with [`LedgerWriter`] are those of [`WriteHandle`].
#[derive(Debug)]
#[doc(alias = "LedgerHandleAdv", alias = "WriteAdvHandle")]
pub struct AdvancedWriter(pub(crate) WriteHandle);

impl AdvancedWriter {
    /// Appends the entry with this id. Calls may come in any order, but the ids must come to
    /// form a run from 0: an entry waits until all before it have been given.
    ///
    /// # Errors
    ///
    /// As for [`LedgerWriter::append`], and also [`Error::DuplicateEntry`], and
    /// [`Error::MissingEntry`] if a gap stays open for the operation timeout or until the close.
    ///
    /// # Cancel safety
    ///
    /// As for [`LedgerWriter::append`].
    pub fn append(&self, entry: impl Into<EntryId>, payload: impl Into<Bytes>) -> Append {
        self.0.append(Some(entry.into().wire()), payload.into())
    }
}

impl Deref for LedgerWriter {
    type Target = WriteHandle;

    fn deref(&self) -> &WriteHandle {
        &self.0
    }
}

impl Deref for AdvancedWriter {
    type Target = WriteHandle;

    fn deref(&self) -> &WriteHandle {
        &self.0
    }
}

/// What both kinds of writer can do besides appending.
///
/// Dropping a writer closes its ledger in the background, after the pending appends.
pub struct WriteHandle {
    id: LedgerId,
    cluster: Arc<Cluster>,
    shared: Arc<SharedWriter>,
}

/// The writer's state machine, shared by its handle and its task.
///
/// A caller runs the machine itself, under the lock, so that an append goes straight to the
/// connections. The task only feeds the machine with replies and the time.
struct SharedWriter {
    state: Mutex<State>,
    /// Tells those who wait for room or for the close to look again.
    changed: Notify,
}

struct State {
    driver: Driver<Writer<Ticket>>,
    task: Waker,
    /// The gauge of pending appends, and this writer's part of it.
    pending: (metrics::Gauge, usize),
}

impl State {
    fn hand_out_results(&mut self) {
        while let Some((ticket, result)) = self.driver.machine.poll_completed() {
            // The caller may have dropped its future.
            let _ = ticket.send(result);
        }
        let ((gauge, counted), pending) = (&mut self.pending, self.driver.machine.pending());
        if *counted != pending {
            gauge.increment(pending as f64 - std::mem::replace(counted, pending) as f64);
        }
    }
}

impl SharedWriter {
    fn call<T>(&self, call: impl FnOnce(&mut Writer<Ticket>, &mut dyn World) -> T) -> T {
        let mut state = self.state.lock();
        let output = state.driver.call(call);
        state.hand_out_results();
        if state.driver.needs_poll() || state.driver.machine.has_room().is_err() {
            state.task.wake_by_ref();
        }
        output
    }

    async fn wait_for<T>(&self, look: impl Fn(&Writer<Ticket>) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.lock().driver.machine) {
                return found;
            }
            changed.await;
        }
    }
}

/// Drives one writer until its close has ended.
struct Task(Arc<SharedWriter>);

impl Task {
    async fn run(self, patience: Duration) {
        let entries = metrics::counter!("ledger_appended_entries_total");
        let bytes = metrics::counter!("ledger_appended_bytes_total");
        let mut counted = (-1, 0);
        let mut clocks = (Instant::now(), host::now());
        let mut step = |cx: &mut Context<'_>| {
            let mut state = self.0.state.lock();
            state.task.clone_from(cx.waker());
            // While the computer is suspended, the steady clock stands still and the time of day
            // goes on. So a jump between the two shows a suspension.
            let (steady, of_day) = std::mem::replace(&mut clocks, (Instant::now(), host::now()));
            if clocks.1 > of_day + (clocks.0 - steady) + patience {
                state.driver.call(Writer::lost_time);
            }
            let events = state.driver.poll_events(cx);
            state.hand_out_results();
            self.0.changed.notify_waiters();
            let writer = &state.driver.machine;
            entries.increment(writer.confirmed().abs_diff(counted.0));
            bytes.increment(writer.length() - counted.1);
            counted = (writer.confirmed(), writer.length());
            if writer.closed().is_some() { Poll::Ready(false) } else { events.map(|()| true) }
        };
        while poll_fn(&mut step).await {}
    }
}

impl Drop for Task {
    /// Nobody must be left waiting if the runtime drops the task.
    fn drop(&mut self) {
        self.0.call(|writer, _| writer.abort(Error::Shutdown));
        self.0.changed.notify_waiters();
    }
}

impl WriteHandle {
    pub(crate) fn start(
        cluster: Arc<Cluster>,
        ledger: Versioned,
        durability: Durability,
        open_at: std::time::Instant,
    ) -> Self {
        let (id, settings) = (ledger.metadata.id, cluster.settings);
        // The timer must belong to the task's runtime. The caller's may end or stand still.
        let _runtime = cluster.runtime.enter();
        let driver = Driver::new(cluster.clone(), id, |world| {
            Writer::new(ledger, open_at, durability, settings, world.now())
        });
        let pending = (metrics::gauge!("ledger_pending_appends"), 0);
        let state = Mutex::new(State { driver, task: Waker::noop().clone(), pending });
        let shared = Arc::new(SharedWriter { state, changed: Notify::new() });
        cluster.runtime.spawn(Task(shared.clone()).run(settings.patience()));
        Self { id, cluster: cluster.clone(), shared }
    }

    /// Stops the writer at once unless it is closed: it sends no entry again, and leaves the ledger open.
    pub(crate) fn abort(&self) {
        self.shared.call(|writer, _| writer.abort(Error::WriterClosed { ledger: self.id }));
    }

    /// The ledger's id.
    pub fn id(&self) -> LedgerId {
        self.id
    }

    /// The ledger's metadata as this writer last saw it.
    pub fn metadata(&self) -> Arc<LedgerMetadata> {
        self.shared.state.lock().driver.machine.ledger().metadata.clone()
    }

    /// The last entry that is certain to survive, with all before it.
    pub fn last_add_confirmed(&self) -> Option<EntryId> {
        EntryId::from_wire(self.shared.state.lock().driver.machine.confirmed())
    }

    /// The payload bytes up to the last add confirmed.
    pub fn length(&self) -> u64 {
        self.shared.state.lock().driver.machine.length()
    }

    /// The largest payload that an append takes.
    pub fn max_entry_size(&self) -> usize {
        self.cluster.settings.max_entry_size()
    }

    /// A reader that knows all that this writer has confirmed so far.
    pub fn reader(&self) -> LedgerReader {
        let state = self.shared.state.lock();
        let writer = &state.driver.machine;
        LedgerReader::new(self.cluster.clone(), writer.ledger().clone(), writer.confirmed())
    }

    /// Waits until an append would be sent at once.
    ///
    /// A producer that does not await its appends calls this before each. It is then held back
    /// to the pace of the slowest bookie. Without that, its backlog may stop the writer.
    ///
    /// # Errors
    ///
    /// [`Error::WriterStopped`] or [`Error::WriterClosed`], as an append would get.
    pub async fn ready(&self) -> Result<()> {
        let look =
            |writer: &Writer<Ticket>| writer.has_room().map(|has| has.then_some(())).transpose();
        self.shared.wait_for(look).await
    }

    /// Makes every entry that has been appended durable, and returns the last add confirmed.
    ///
    /// Under [deferred sync](crate::CreateLedger::deferred_sync) this syncs the journals of the
    /// whole ensemble. Otherwise it only waits for those entries.
    ///
    /// # Cancel safety
    ///
    /// The force starts with the call and goes on if the future is dropped.
    pub fn force(&self) -> impl Future<Output = Result<Option<EntryId>>> + Send + use<> {
        let (ticket, result) = oneshot::channel();
        self.shared.call(|writer, world| writer.force(ticket, world));
        result.map(|result| result.unwrap_or_else(shut_down).map(EntryId::from_wire))
    }

    /// Waits for the pending appends, forces them if need be, and closes the ledger.
    /// It also waits for the copies beyond the ack quorum, as long as their bookies are storing them.
    /// Calling it again gives the same result.
    ///
    /// # Errors
    ///
    /// If the writer has stopped, this returns why. It still tries to close the ledger at the
    /// last add confirmed, and never touches one that another client has fenced. After any
    /// error, [recovery](crate::OpenLedger::recover) tells where the ledger ends.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the close goes on if it is dropped.
    pub async fn close(&self) -> Result<Arc<LedgerMetadata>> {
        self.shared.call(Writer::close);
        let closed = self.shared.wait_for(|writer| writer.closed().cloned()).await?;
        Ok(closed.metadata)
    }

    fn append(&self, id: Option<i64>, payload: Bytes) -> Append {
        let (ticket, result) = oneshot::channel();
        let key = self.shared.call(|writer, world| writer.append(id, payload, ticket, world));
        Append { result, waiting: key.map(|key| (self.shared.clone(), key)) }
    }
}

impl Drop for WriteHandle {
    fn drop(&mut self) {
        self.shared.call(Writer::close);
    }
}

impl fmt::Debug for WriteHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteHandle").field("ledger", &self.id).finish_non_exhaustive()
    }
}

/// An append that is under way. It resolves to the entry's id once the entry is acknowledged.
#[must_use = "the entry is written even so, but only this future tells when"]
pub struct Append {
    result: oneshot::Receiver<Result<i64>>,
    /// The writer and the append's key in it, if the entry could not be sent at once.
    waiting: Option<(Arc<SharedWriter>, i64)>,
}

fn shut_down(_: oneshot::error::RecvError) -> Result<i64> {
    Err(Error::Shutdown.in_doubt())
}

impl Future for Append {
    type Output = Result<EntryId>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Under the task's budget, a set of many appends would poll most of them in vain.
        let result = ready!(unconstrained(&mut self.result).poll_unpin(cx));
        let result = result.unwrap_or_else(shut_down);
        if let (Some((shared, _)), Err(error)) = (self.waiting.take(), &result) {
            shared.state.lock().driver.machine.seen(error);
        }
        Poll::Ready(result.map(EntryId::at))
    }
}

impl Drop for Append {
    fn drop(&mut self) {
        if let Some((shared, key)) = self.waiting.take() {
            // The key may belong to another append, whose ticket is still open.
            self.result.close();
            shared.state.lock().driver.machine.abandon(key, Ticket::is_closed);
        }
    }
}

impl fmt::Debug for Append {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Append").finish_non_exhaustive()
    }
}
