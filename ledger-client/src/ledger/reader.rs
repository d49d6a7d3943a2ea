//! The handle that reads a ledger, and the stream of its entries.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::ledger::cluster::Cluster;
use crate::ledger::driver::Driver;
use crate::metadata::{Version, Versioned};
use crate::model::entry::Seal;
use crate::replication::{LacQuery, Reader, Until};
use crate::{Entry, EntryId, EntryRange, Error, LedgerId, LedgerMetadata, Result};

/// Reads a ledger. It cannot write, holds nothing on any server and needs no closing.
///
/// ```no_run
/// # use futures::TryStreamExt;
/// # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
/// let reader = bk.open_ledger(42).await?;
/// let mut entries = reader.read(..);
/// while let Some(entry) = entries.try_next().await? {
///     println!("{}: {} bytes", entry.id(), entry.payload().len());
/// }
/// # Ok(()) }
/// ```
///
/// Not even the client that has recovered a ledger can add to it:
///
/// ```compile_fail,E0599
/// # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
/// bk.open_ledger(42).recover().await?.append("more").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "ReadHandle", alias = "ReadOnlyLedgerHandle")]
pub struct LedgerReader(Arc<OpenedLedger>);

struct OpenedLedger {
    id: LedgerId,
    cluster: Arc<Cluster>,
    seal: Seal,
    /// The newest that any clone or stream of this reader has learnt.
    known: Mutex<Known>,
}

#[derive(Clone)]
struct Known {
    ledger: Versioned,
    confirmed: i64,
}

impl LedgerReader {
    pub(crate) fn new(cluster: Arc<Cluster>, ledger: Versioned, confirmed: i64) -> Self {
        let (id, seal) = (ledger.metadata.id, ledger.metadata.seal());
        let confirmed = confirmed.max(ledger.metadata.confirmed());
        Self(Arc::new(OpenedLedger {
            id,
            cluster,
            seal,
            known: Mutex::new(Known { ledger, confirmed }),
        }))
    }

    /// The ledger's id.
    pub fn id(&self) -> LedgerId {
        self.0.id
    }

    /// The ledger's metadata as this reader last saw it.
    pub fn metadata(&self) -> Arc<LedgerMetadata> {
        self.known().ledger.metadata
    }

    /// The last entry that this reader knows to be confirmed, without asking anyone. For a closed
    /// ledger that is its last entry.
    pub fn last_add_confirmed(&self) -> Option<EntryId> {
        EntryId::from_wire(self.known().confirmed)
    }

    /// Asks ZooKeeper and the bookies for the last add confirmed.
    ///
    /// While ZooKeeper is away, it waits 1 s and then asks the bookies that it already knows. The
    /// answer is then still a confirmed entry, but can be too low if the ledger was closed or all
    /// of its bookies were replaced meanwhile.
    ///
    /// # Errors
    ///
    /// [`Error::TooFewAnswers`] if the bookies that failed could be hiding a later entry.
    pub async fn read_last_add_confirmed(&self) -> Result<Option<EntryId>> {
        self.read_last_stored().await?;
        Ok(self.last_add_confirmed())
    }

    /// Like [`Self::read_last_add_confirmed`], but returns the highest entry that any answering
    /// bookie has, whether or not it is confirmed.
    pub(crate) async fn read_last_stored(&self) -> Result<i64> {
        self.reload().await?;
        let Known { ledger, confirmed } = self.known();
        if ledger.metadata.is_closed() {
            return Ok(confirmed);
        }
        let query = Driver::new(self.0.cluster.clone(), self.id(), |world| {
            LacQuery::start(&ledger.metadata, self.0.seal.clone(), world)
        });
        let (published, stored) = query.run().await?;
        self.learn(&ledger, published);
        Ok(stored.max(confirmed))
    }

    /// Reads confirmed entries. A range without an end stops at the last add confirmed, which is
    /// looked up when the stream is first polled.
    ///
    /// # Errors
    ///
    /// A range that ends too late yields only [`Error::Unconfirmed`], or [`Error::NoSuchEntry`]
    /// if the ledger is closed. [`Error::Unreadable`] means that every replica failed, twice.
    pub fn read(&self, range: impl Into<EntryRange>) -> Entries {
        let (reader, range) = (self.clone(), range.into());
        Entries::new(async move {
            if range.last.is_none_or(|last| last > reader.known().confirmed) {
                reader.read_last_add_confirmed().await?;
            }
            reader.check_end(range)?;
            let confirmed = reader.known().confirmed;
            let last = range.last.unwrap_or(confirmed);
            if last > confirmed.max(range.first - 1) {
                let entry = EntryId::at(range.first.max(confirmed + 1));
                return Err(Error::Unconfirmed { ledger: reader.id(), entry });
            }
            Ok(reader.scan(range.first, Until::Entry(last), stream::pending().boxed()))
        })
    }

    /// Reads one confirmed entry.
    pub async fn read_entry(&self, entry: impl Into<EntryId>) -> Result<Entry> {
        let entry = entry.into();
        let found = self.read(entry..=entry).try_next().await?;
        found.ok_or(Error::NoSuchEntry { ledger: self.id(), entry })
    }

    /// Reads entries whether or not they are confirmed. A range without an end stops before the
    /// first entry that no replica has.
    ///
    /// An unconfirmed entry may be dropped by recovery, and then was never part of the ledger.
    /// Nothing past the end of a closed ledger is returned.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchEntry`] when a range with an end reaches an entry that does not exist.
    pub fn read_unconfirmed(&self, range: impl Into<EntryRange>) -> Entries {
        let (reader, range) = (self.clone(), range.into());
        Entries::new(async move {
            reader.reload().await?;
            reader.check_end(range)?;
            let until = range.last.map_or(Until::Absent, Until::Entry);
            Ok(reader.scan(range.first, until, stream::pending().boxed()))
        })
    }

    /// Reads from `first` on, yields each further entry once it is confirmed, and ends with the
    /// ledger's last entry once it is closed.
    ///
    /// It follows ensemble changes, and waits through outages of bookies and of ZooKeeper. If the
    /// writer dies, it waits until somebody recovers the ledger.
    pub fn tail(&self, first: impl Into<EntryId>) -> Entries {
        let (reader, first) = (self.clone(), first.into().wire());
        Entries::new(async move {
            let changes = if reader.metadata().is_closed() {
                stream::pending().boxed()
            } else {
                let mut watching = Box::pin(reader.clone().watch());
                match reader.unless_away(&mut watching).await {
                    Some(changes) => changes?.map(Ok).boxed(),
                    None => stream::once(watching).map_ok(|it| it.map(Ok)).try_flatten().boxed(),
                }
            };
            Ok(reader.scan(first, Until::Closed, changes))
        })
    }

    /// The first confirmed entry from `first` to `last` that is not lost.
    pub(crate) async fn first_survivor(&self, first: i64, last: i64) -> Result<Option<Entry>> {
        let Known { ledger, confirmed } = self.known();
        self.0.cluster.first_survivor(&ledger.metadata, (first, last.min(confirmed))).await
    }

    fn known(&self) -> Known {
        self.0.known.lock().clone()
    }

    /// Yields whenever the metadata may have changed. It waits for ZooKeeper however long it takes.
    async fn watch(self) -> Result<BoxStream<'static, ()>> {
        let mut outage = self.0.cluster.zk.outage();
        loop {
            match self.0.cluster.store.watch(self.id()).await {
                Err(Error::ZooKeeper(error)) => outage.wait(error).await?,
                // The first item stands for the changes before the watch was set.
                changes => return Ok(stream::iter([()]).chain(changes?).boxed()),
            }
        }
    }

    /// Gives `None` if the call takes long and the client has no connection to ZooKeeper.
    async fn unless_away<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        let (cluster, mut call) = (&self.0.cluster, pin!(call));
        loop {
            if let Ok(output) = timeout(cluster.settings.patience(), &mut call).await {
                return Some(output);
            }
            cluster.zk.connection_state().filter(|state| state.is_connected())?;
        }
    }

    /// Reads the metadata of an open ledger again, unless ZooKeeper is away.
    async fn reload(&self) -> Result<()> {
        if self.metadata().is_closed() {
            return Ok(());
        }
        match self.unless_away(self.0.cluster.store.load(self.id())).await {
            Some(Ok(fresh)) => self.learn(&self.known().ledger.same_ledger(fresh)?, -1),
            Some(Err(error)) if !error.is_transient() => return Err(error),
            _ => tracing::warn!(ledger = %self.id(), "ZooKeeper is away; using older metadata"),
        }
        Ok(())
    }

    fn learn(&self, ledger: &Versioned, confirmed: i64) {
        let mut known = self.0.known.lock();
        if ledger.version > known.ledger.version {
            known.ledger = ledger.clone();
        }
        let metadata = &known.ledger.metadata;
        known.confirmed =
            metadata.end().unwrap_or(known.confirmed.max(confirmed).max(metadata.confirmed()));
    }

    fn check_end(&self, range: EntryRange) -> Result<()> {
        match (self.metadata().end(), range.last) {
            (Some(end), Some(last)) if last > end && last >= range.first => {
                let entry = EntryId::at(range.first.max(end + 1));
                Err(Error::NoSuchEntry { ledger: self.id(), entry })
            }
            _ => Ok(()),
        }
    }

    fn scan(self, first: i64, until: Until, changes: BoxStream<'static, Result<()>>) -> Scan {
        let Known { ledger, confirmed } = self.known();
        let reported = (ledger.version, confirmed);
        let OpenedLedger { cluster, seal, .. } = &*self.0;
        let driver = Driver::new(cluster.clone(), self.id(), |world| {
            Reader::start(ledger, seal.clone(), confirmed, (first, until), &cluster.settings, world)
        });
        let entries_read = metrics::counter!("ledger_read_entries_total");
        Scan { reader: self, driver, changes: changes.fuse(), reported, entries_read }
    }
}

impl fmt::Debug for LedgerReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LedgerReader").field("ledger", &self.id()).finish_non_exhaustive()
    }
}

/// Entries in order, each with its digest verified. The stream ends after its first error.
///
/// It reads ahead within the client's limit while it is polled, and has no task of its own.
///
/// # Cancel safety
///
/// Dropping a `next()` future loses no entry. Dropping the stream leaves nothing behind.
#[must_use = "streams do nothing unless polled"]
pub struct Entries(BoxStream<'static, Result<Entry>>);

impl Entries {
    fn new(start: impl Future<Output = Result<Scan>> + Send + 'static) -> Self {
        Self(stream::once(start).try_flatten().boxed())
    }
}

impl Stream for Entries {
    type Item = Result<Entry>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entries").finish_non_exhaustive()
    }
}

struct Scan {
    reader: LedgerReader,
    driver: Driver<Reader>,
    changes: stream::Fuse<BoxStream<'static, Result<()>>>,
    /// The metadata version and last add confirmed that were last passed on to `reader`.
    reported: (Version, i64),
    entries_read: metrics::Counter,
}

impl Stream for Scan {
    type Item = Result<Entry>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let scan = &mut *self;
        loop {
            if let Poll::Ready(item) = scan.driver.call(Reader::poll_entry) {
                scan.entries_read.increment(u64::from(matches!(item, Some(Ok(_)))));
                return Poll::Ready(item);
            }
            while let Poll::Ready(Some(change)) = scan.changes.poll_next_unpin(cx) {
                if let Err(error) = change {
                    scan.driver.machine.stop();
                    return Poll::Ready(Some(Err(error)));
                }
                scan.driver.call(Reader::refresh);
            }
            ready!(scan.driver.poll_events(cx));
            let machine = &scan.driver.machine;
            let learnt = (machine.ledger().version, machine.confirmed());
            if std::mem::replace(&mut scan.reported, learnt) != learnt {
                scan.reader.learn(machine.ledger(), machine.confirmed());
            }
        }
    }
}
