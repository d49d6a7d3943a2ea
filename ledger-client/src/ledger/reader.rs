//! The handle that reads a ledger, and the stream of its entries.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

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
pub struct LedgerReader(Arc<Shared>);

struct Shared {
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
        Self(Arc::new(Shared { id, cluster, seal, known: Mutex::new(Known { ledger, confirmed }) }))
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

    /// Asks the metadata store and the bookies how far the ledger is confirmed by now.
    ///
    /// # Errors
    ///
    /// [`Error::TooFewAnswers`] if the bookies that failed could be hiding a later entry.
    pub async fn read_last_add_confirmed(&self) -> Result<Option<EntryId>> {
        if !self.metadata().is_closed() {
            let ledger = self.reload().await?;
            if !ledger.metadata.is_closed() {
                let query = Driver::new(self.0.cluster.clone(), self.id(), |world| {
                    LacQuery::start(&ledger.metadata, self.0.seal.clone(), world)
                });
                self.learn(&ledger, query.run().await?);
            }
        }
        Ok(self.last_add_confirmed())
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
            if !reader.metadata().is_closed() {
                reader.reload().await?;
            }
            reader.check_end(range)?;
            let until = range.last.map_or(Until::Absent, Until::Entry);
            Ok(reader.scan(range.first, until, stream::pending().boxed()))
        })
    }

    /// Reads from `first` on, yields each further entry once it is confirmed, and ends with the
    /// ledger's last entry once it is closed.
    ///
    /// It follows ensemble changes, and waits through outages of ZooKeeper. If the writer dies,
    /// it waits until somebody recovers the ledger.
    pub fn tail(&self, first: impl Into<EntryId>) -> Entries {
        let (reader, first) = (self.clone(), first.into().wire());
        Entries::new(async move {
            let changes = if reader.metadata().is_closed() {
                stream::pending().boxed()
            } else {
                // The first item stands for the changes before the watch was set.
                stream::iter([()]).chain(reader.0.cluster.store.watch(reader.id()).await?).boxed()
            };
            Ok(reader.scan(first, Until::Closed, changes))
        })
    }

    fn known(&self) -> Known {
        self.0.known.lock().clone()
    }

    async fn reload(&self) -> Result<Versioned> {
        let fresh = self.0.cluster.store.load(self.id()).await?;
        let fresh = self.known().ledger.same_ledger(fresh)?;
        self.learn(&fresh, -1);
        Ok(fresh)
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

    fn scan(self, first: i64, until: Until, changes: BoxStream<'static, ()>) -> Scan {
        let Known { ledger, confirmed } = self.known();
        let reported = (ledger.version, confirmed);
        let Shared { cluster, seal, .. } = &*self.0;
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
    changes: stream::Fuse<BoxStream<'static, ()>>,
    /// What the handle has been told.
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
            while let Poll::Ready(Some(())) = scan.changes.poll_next_unpin(cx) {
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
