//! Writing a ledger, reading it back and deleting it, to see that bookies work.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{Admin, AdminError};
use crate::bookie::{AddKind, Request};
use crate::{BookieId, Entry, EntryId, Error, LedgerId, LedgerMetadata, Quorum, Result};

const IN_FLIGHT: usize = 256;

/// A test that has passed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TestReport {
    /// The ledger that it used, and has deleted.
    pub ledger: LedgerId,
    /// How many entries were written and read back.
    pub entries: u64,
    /// How long writing took.
    pub write_time: Duration,
    /// How long reading took.
    pub read_time: Duration,
}

impl Admin {
    /// Writes a ledger as any program would, compares what it reads back, and deletes it.
    ///
    /// # Cancel safety
    ///
    /// The ledger is deleted in the background, unless the call is dropped while creating it.
    #[doc(alias = "simpletest")]
    pub async fn simple_test(&self, quorum: Quorum, entries: u64) -> Result<TestReport> {
        require_entries(entries)?;
        let (ensemble, write, ack) =
            (quorum.ensemble_size(), quorum.write_quorum(), quorum.ack_quorum());
        let writer = self.client().create_ledger().quorum(ensemble, write, ack).await?;
        let append = |entry| writer.append(payload(entry));
        let appends = stream::iter(0..entries).map(append).buffered(IN_FLIGHT).map_ok(drop);
        let read_back = async {
            writer.close().await?;
            Ok::<_, Error>(self.client().open_ledger(writer.id()).await?.read(..))
        };
        let reads = stream::once(read_back).try_flatten();
        self.run_test(writer.id(), entries, appends.boxed(), reads.boxed()).await
    }

    /// Like [`simple_test`](Self::simple_test), but on exactly this bookie. If it fails, it is not
    /// replaced.
    #[doc(alias = "bookiesanity")]
    pub async fn sanity_test(&self, bookie: &BookieId, entries: u64) -> Result<TestReport> {
        require_entries(entries)?;
        self.bookie(bookie).await?;
        // Create metadata, because a bookie erases the entries of a ledger that has none.
        let template =
            LedgerMetadata::new(LedgerId(0), Quorum::new(1, 1, 1)?, vec![bookie.clone()]);
        let created = self.cluster.store.create(&template, None).await?;
        let (ledger, seal) = (created.metadata.id, created.metadata.seal());
        let failure = |source| Error::Bookie { ledger, bookie: bookie.clone(), source };
        let add = |entry: u64| {
            let data = payload(entry);
            let entry =
                seal.entry(EntryId(entry).wire(), -1, (entry + 1) * data.len() as u64, data);
            self.cluster.ask(
                bookie,
                ledger,
                Request::Add { key: seal.key, entry, kind: AddKind::Synced },
            )
        };
        let read = |entry| self.cluster.read_copy(bookie, ledger, &seal, EntryId(entry).wire());
        let adds =
            stream::iter(0..entries).map(add).buffered(IN_FLIGHT).map_ok(drop).map_err(failure);
        let reads = stream::iter(0..entries).map(read).buffered(IN_FLIGHT).map_err(failure);
        self.run_test(ledger, entries, adds.boxed(), reads.boxed()).await
    }

    async fn run_test(
        &self,
        ledger: LedgerId,
        entries: u64,
        mut writes: stream::BoxStream<'_, Result<()>>,
        mut reads: stream::BoxStream<'_, Result<Entry>>,
    ) -> Result<TestReport> {
        let mut scratch = Scratch { admin: self, ledger: Some(ledger) };
        let test = async {
            let (meter, started) =
                (self.observer.begin("writing entries", entries), Instant::now());
            while writes.try_next().await?.is_some() {
                meter.advance(1, PAYLOAD_LEN as u64);
            }
            let (meter, written) =
                (self.observer.begin("reading entries", entries), Instant::now());
            for entry in 0..entries {
                if reads.try_next().await?.is_none_or(|read| read.payload() != payload(entry)) {
                    return Err(AdminError::TestFailed { ledger, entry: EntryId(entry) }.into());
                }
                meter.advance(1, PAYLOAD_LEN as u64);
            }
            Ok(TestReport {
                ledger,
                entries,
                write_time: written - started,
                read_time: written.elapsed(),
            })
        };
        let outcome: Result<_> = test.await;
        let deleted = self.cluster.store.delete(ledger).await;
        scratch.ledger.take_if(|_| deleted.is_ok());
        outcome.and_then(|report| deleted.map(|()| report))
    }
}

const PAYLOAD_LEN: usize = 100;

fn payload(entry: u64) -> Bytes {
    format!("{entry:0PAYLOAD_LEN$}").into()
}

fn require_entries(entries: u64) -> Result<()> {
    if entries == 0 {
        return Err(Error::InvalidArgument("a test needs at least one entry".into()));
    }
    Ok(())
}

/// Deletes the test's ledger in the background, if the test is dropped or its own delete fails.
struct Scratch<'a> {
    admin: &'a Admin,
    ledger: Option<LedgerId>,
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let Some(ledger) = self.ledger else { return };
        drop(self.admin.cluster.zk.in_background(|zk| {
            let store = self.admin.store_on(zk);
            async move {
                if let Err(error) = store.delete(ledger).await {
                    tracing::warn!(%ledger, %error, "cannot delete a test ledger");
                }
                Ok(())
            }
        }));
    }
}
