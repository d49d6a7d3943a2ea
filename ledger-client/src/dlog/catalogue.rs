//! A writer's work in ZooKeeper: recovering, beginning and completing segments.
//!
//! Each change is one transaction that checks the lock's node, and names the versions that were
//! read. So it is applied at most once. If a writer dies after any step, a Java or Rust writer can
//! continue from there. The znode `allocation` names a ledger that is not listed, so that the next
//! writer can delete it.
//!
//! | To | Steps |
//! |---|---|
//! | Begin a segment | Note a new ledger's id in `allocation`; create the ledger; list it and clear `allocation` |
//! | Complete one | Close its ledger; replace its znode, and raise `maxtxid` |
//! | Drop an empty one | Close its ledger; delete its znode, and note the ledger in `allocation` |
//! | Clear `allocation` | Raise its version; delete the ledger; clear it |

use bytes::Bytes;
use curator_framework::{ErrorKind, Node, Transaction, host};
use futures::future::try_join5;

use super::format::{Encoder, End, Pending, Segment, decimal};
use super::lock::{Lock, LockNode};
use super::segments::Segments;
use super::stream::LAYOUT_VERSION;
use super::{DlogError, LogStream};
use crate::log::commit;
use crate::log::engine::Catalogue;
use crate::metadata::{Draft, Folder, fresh, get_or_none};
use crate::replication::Durability;
use crate::{
    DigestType, Error, LedgerId, LedgerMetadata, LedgerWriter, Quorum, Result, WriteHandle,
};

/// The settings of a writer's new ledgers.
#[derive(Clone)]
pub(super) struct LedgerSettings {
    pub(super) quorum: Quorum,
    pub(super) password: Bytes,
}

/// The metadata of a stream, as the holder of its lock changes it.
pub(super) struct LockedStream {
    pub(super) list: Segments,
    pub(super) counters: Counters,
    pub(super) node: LockNode,
    /// `None` once it is released.
    lock: Option<Lock>,
    /// Segments from this number on must be this writer's. Any other segment there means a
    /// takeover. It is set once the earlier writers' segments are recovered.
    own_from: u64,
    /// The last ledger that this writer tried to list.
    own: Option<LedgerId>,
    /// The last ledger that this writer closed, and where its records end.
    written: Option<(LedgerId, Option<End>)>,
}

/// The znodes that hold a number, each with its version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Counters {
    highest_segment: (u64, i32),
    pub(super) highest_txid: (u64, i32),
    allocation: (Option<LedgerId>, i32),
}

impl Counters {
    /// Fails if the lock is lost.
    async fn load(stream: &LogStream, lock: &LockNode) -> Result<Self> {
        let zk = &stream.namespace.zk;
        let paths = ["version", "ledgers", "maxtxid", "allocation"].map(|name| stream.node(name));
        let read = || {
            let [a, b, c, d] = paths.each_ref().map(|path| get_or_none(zk, path));
            try_join5(a, b, c, d, get_or_none(zk, &lock.path))
        };
        let (version, ledgers, txid, allocation, held) = fresh(zk, read).await?;
        held.ok_or_else(|| lock.loss())?;
        let bad = |name, reason: &str| Error::BadMetadata {
            path: stream.node(name),
            reason: reason.into(),
        };
        if version.is_none_or(|node| node.data != LAYOUT_VERSION) {
            return Err(bad("version", "it names a layout that this client does not know"));
        }
        let number = |name, node: Option<Node>| {
            let node = node.ok_or_else(|| bad(name, "it is missing"))?;
            let number = decimal(&node.data);
            if number.is_none() && !node.data.is_empty() {
                return Err(bad(name, "it does not hold a number from 0 up"));
            }
            Ok((number, node.stat.version))
        };
        let or_zero = |(number, version): (Option<u64>, i32)| (number.unwrap_or(0), version);
        let (leftover, version) = number("allocation", allocation)?;
        Ok(Self {
            highest_segment: or_zero(number("ledgers", ledgers)?),
            highest_txid: or_zero(number("maxtxid", txid)?),
            allocation: (leftover.map(LedgerId), version),
        })
    }
}

impl LockedStream {
    /// Reads the stream's metadata. This must happen after the lock is taken, because the previous
    /// holder may have changed it until then.
    pub(super) async fn new(stream: &LogStream, lock: Lock) -> Result<Self> {
        let node = lock.node.clone();
        let (counters, list) =
            (Counters::load(stream, &node).await?, Segments::load(stream).await?);
        let (lock, own_from) = (Some(lock), u64::MAX);
        Ok(Self { list, counters, node, lock, own_from, own: None, written: None })
    }

    /// Reads the counters, and then the list. In that order, a segment that is begun or completed
    /// in between leaves the counters' versions out of date. Our next change then fails, instead of
    /// acting on an inconsistent view.
    async fn reload(&mut self) -> Result<()> {
        self.counters = Counters::load(&self.list.stream, &self.node).await?;
        self.list.reload().await?;
        // Java can be configured to write without the lock, so holding the lock does not rule out a
        // takeover.
        match self.list.starting_at(self.own_from).iter().all(|it| Some(it.ledger) == self.own) {
            true => Ok(()),
            false => Err(self.list.stream.taken_over()),
        }
    }

    /// Commits `change`, and returns whether it is known to be applied. False means that the
    /// metadata has changed and has been reloaded. The cause may be an earlier copy of this same
    /// change.
    async fn propose(&mut self, change: Transaction) -> Result<bool> {
        use ErrorKind::{BadVersion, NoNode, NodeExists};
        let Err(refusal) = commit(&self.list.stream.namespace.zk, change).await else {
            return Ok(true);
        };
        if matches!(refusal.kind(), BadVersion | NoNode | NodeExists) {
            let before = (self.counters, self.list.stat.cversion);
            self.reload().await?;
            if before != (self.counters, self.list.stat.cversion) {
                return Ok(false);
            }
        }
        Err(refusal.into())
    }

    /// Adds a write to `change` that sets `allocation` to `ledger`, or clears it.
    fn allocate_in(&self, change: Transaction, ledger: Option<LedgerId>) -> Transaction {
        let data = ledger.map(|ledger| ledger.to_string()).unwrap_or_default();
        change.set_if(self.list.stream.node("allocation"), data, self.counters.allocation.1)
    }

    /// As [`propose`](Self::propose), for a change of `allocation` alone.
    async fn allocate(&mut self, ledger: Option<LedgerId>) -> Result<bool> {
        let is_applied = self.propose(self.allocate_in(self.node.transaction(), ledger)).await?;
        if is_applied {
            self.counters.allocation = (ledger, self.counters.allocation.1.wrapping_add(1));
        }
        Ok(is_applied)
    }

    /// Deletes the ledger that `allocation` names, if any.
    pub(super) async fn clear_allocation(&mut self) -> Result<()> {
        while let Some(ledger) = self.counters.allocation.0 {
            // Rewrite `allocation` to raise its version first. A transaction that would list the
            // ledger may still be in flight, and it now fails.
            if self.allocate(Some(ledger)).await? {
                if self.list.all.iter().all(|segment| segment.ledger != ledger) {
                    self.list.stream.namespace.client.delete_ledger(ledger).await?;
                }
                self.allocate(None).await?;
            }
        }
        Ok(())
    }

    /// Completes or drops every segment in progress, and deletes any ledger that is not listed.
    pub(super) async fn settle(&mut self) -> Result<()> {
        loop {
            self.clear_allocation().await?;
            let Some(open) = self.list.all.iter().find(|it| it.end.is_none()).cloned() else {
                self.own_from = self.list.next_number();
                return Ok(());
            };
            let stream = &self.list.stream;
            let end = match self.written {
                Some((ledger, end)) if ledger == open.ledger => end,
                _ => async { stream.end_of(&open, &stream.recover(&open).await?).await }
                    .await
                    .map_err(|error| stream.in_segment(&open, error))?,
            };
            let change = self.completion(&open, end).await?;
            if self.propose(change).await? {
                self.reload().await?;
            }
        }
    }

    /// Builds the transaction that completes the segment `open`, whose ledger is closed. If the
    /// segment is empty and the newest, the transaction drops it instead.
    async fn completion(&self, open: &Segment, end: Option<End>) -> Result<Transaction> {
        let (stream, Counters { highest_segment, highest_txid, .. }) =
            (&self.list.stream, self.counters);
        let change = (self.node.transaction().delete(stream.segment_node(&open.name))).set_if(
            stream.node("ledgers"),
            highest_segment.0.max(open.number).to_string(),
            highest_segment.1,
        );
        let end = match end {
            Some(end) => end,
            None if open.number + 1 == self.list.next_number() => {
                return Ok(self.allocate_in(change, Some(open.ledger)));
            }
            // Java begins the next segment before it completes the previous one. So this empty
            // segment has a successor, and dropping it would leave a gap in the numbers.
            None => End { last: None, txid: open.first_txid, count: 0 },
        };
        let Ok(txid) = u64::try_from(end.txid) else {
            let reason = format!("its last record has the transaction id {}", end.txid);
            return Err(stream.damaged(&open.name, reason));
        };
        let previous = open.number.checked_sub(1).and_then(|number| self.list.get(number));
        let now = host::unix_time().as_millis().try_into().unwrap_or(i64::MAX);
        let done = open.completed(end, previous, now);
        let folder = Folder::at(&stream.namespace.zk, &stream.node("ledgers")).await?;
        Ok(change.op(folder.op(&stream.segment_node(&done.name), done.encode())?).set_if(
            stream.node("maxtxid"),
            highest_txid.0.max(txid).to_string(),
            highest_txid.1,
        ))
    }

    /// Fails if the newest segments are missing from the list. Beginning a new segment would hide
    /// that damage.
    pub(super) fn check_numbers(&self) -> Result<()> {
        let (highest, next) = (self.counters.highest_segment.0, self.list.next_number());
        if highest == next || highest + 1 == next || (highest == 0 && self.list.all.is_empty()) {
            return Ok(());
        }
        let reason = format!("it was the last to be begun, but the list goes on at {next}");
        Err(self.list.stream.damaged(&highest.to_string(), reason))
    }

    /// One attempt to list a new segment. After `None`, the caller must [`settle`](Self::settle)
    /// the stream before it tries again.
    async fn try_begin(
        &mut self,
        settings: &LedgerSettings,
        draft: Draft,
        first_txid: u64,
    ) -> Result<Option<(LedgerWriter, Encoder)>> {
        let stream = self.list.stream.clone();
        let (client, quorum, id) = (&stream.namespace.client, settings.quorum, draft.id());
        let cluster = &client.cluster;
        // Somebody may have created a ledger with this id by choosing it. That ledger must not get
        // into `allocation`, or the next writer would delete it.
        match cluster.store.load(id).await {
            Err(Error::NoSuchLedger { .. }) => {}
            taken => return taken.map(|_| None),
        }
        let template = (client.create_ledger())
            .quorum(quorum.ensemble_size(), quorum.write_quorum(), quorum.ack_quorum())
            // Java's readers name this digest when they open a ledger.
            .digest(DigestType::Crc32)
            .password(&settings.password)
            .template()
            .await?;
        let folder = Folder::at(&stream.namespace.zk, &stream.node("ledgers")).await?;
        let open_at = cluster.connect_ahead(&template, Durability::Synced).await;
        if !self.allocate(Some(id)).await? {
            return Ok(None);
        }
        let alone = cluster.zk.transaction();
        let Some(ledger) = cluster.store.create_with(draft, &template, alone).await? else {
            return self.allocate(None).await.map(|_| None);
        };
        let mut segment = Segment::begun(self.list.next_number(), id, first_txid.cast_signed());
        // An empty segment with this number was dropped earlier. A paused Java writer may still be
        // about to drop it too, by name and without checking a version or its lock. So give the new
        // segment a different name.
        if self.counters.highest_segment.0 == segment.number {
            segment.name = format!("{}_{id}", segment.name);
        }
        let listing = (self.allocate_in(self.node.transaction(), None))
            .op(folder.op(&stream.segment_node(&segment.name), segment.encode())?)
            .set_if(
                stream.node("ledgers"),
                segment.number.to_string(),
                self.counters.highest_segment.1,
            );
        self.own = Some(id);
        match self.propose(listing).await {
            Ok(true) => {}
            Ok(false) if self.list.all.last() == Some(&segment) => {}
            Ok(false) => return Ok(None),
            Err(error) => {
                // A new writer may have tried to delete this ledger before it existed, which would
                // leak it. Without the lock we can no longer list the ledger, so a fresh list shows
                // for certain whether it is safe to delete.
                if matches!(error, Error::Dlog(DlogError::LockLost { .. }))
                    && self.list.reload().await.is_ok()
                    && self.list.all.iter().all(|segment| segment.ledger != id)
                {
                    client.delete_ledger(id).await?;
                }
                return Err(error);
            }
        }
        tracing::info!(stream = %stream.path(), segment.number, ledger = %id, "a segment has begun");
        let handle = WriteHandle::start(cluster.clone(), ledger, Durability::Synced, open_at);
        Ok(Some((LedgerWriter(handle), Encoder::new(segment.number))))
    }

    pub(super) async fn release(&mut self) {
        if let Some(lock) = self.lock.take() {
            lock.release().await;
        }
    }
}

/// Adapts a [`LockedStream`] to the engine's [`Catalogue`] trait.
pub(super) struct SegmentList {
    pub(super) hold: LockedStream,
    pub(super) settings: LedgerSettings,
    /// The id of the next ledger, if it has been reserved in advance.
    pub(super) draft: Option<Draft>,
}

impl Catalogue for SegmentList {
    type Segment = Encoder;

    /// A segment's znode holds the transaction id of its first record, so it cannot be written
    /// before that record is known.
    const BEGINS_AHEAD: bool = false;

    async fn prepare(&mut self) {
        // Errors can be ignored here: `begin` repeats the request, and reports them.
        self.draft = self.hold.list.stream.namespace.client.cluster.store.draft(None).await.ok();
    }

    fn ended(&mut self, encoder: Encoder, ledger: &LedgerMetadata) {
        self.hold.written = Some((ledger.id, encoder.end));
    }

    async fn begin(&mut self, next: Option<&Pending>) -> Result<(LedgerWriter, Encoder)> {
        let first_txid = next.expect("a segment is begun for a batch").first_txid();
        let store = self.hold.list.stream.namespace.client.cluster.store.clone();
        loop {
            self.complete().await?;
            let draft = match self.draft.take() {
                Some(draft) => draft,
                None => store.draft(None).await?,
            };
            if let Some(begun) = self.hold.try_begin(&self.settings, draft, first_txid).await? {
                return Ok(begun);
            }
        }
    }

    async fn complete(&mut self) -> Result<()> {
        self.hold.reload().await?;
        self.hold.settle().await
    }

    async fn close(&mut self) {
        self.hold.release().await;
    }

    async fn explain_failure(&mut self, error: Error) -> Error {
        if !matches!(error.reason(), Error::NoSuchLedger { .. } | Error::Fenced { .. }) {
            return error;
        }
        let deadline = self.hold.list.stream.namespace.zk.brief_deadline();
        match deadline.run(self.hold.reload()).await {
            Some(Err(cause)) if cause.is_fenced() => cause,
            _ => error,
        }
    }
}
