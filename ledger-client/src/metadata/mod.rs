//! What is known about a ledger apart from its entries, and where that is kept.

mod creation;
mod folder;
mod format;
mod id_generator;
mod layout;
mod reads;
pub(crate) mod text;
mod uri;
mod versioned;
mod watches;
mod zookeeper;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

pub(crate) use self::creation::Draft;
pub(crate) use self::folder::Folder;
pub use self::format::MetadataFormat;
pub use self::layout::Layout;
pub(crate) use self::layout::level_number;
pub(crate) use self::reads::{children_or_none, fresh, get_fresh, get_or_none};
pub use self::uri::MetadataUri;
pub(crate) use self::uri::{split_address, tidy_root};
pub(crate) use self::versioned::{Version, Versioned};
pub(crate) use self::zookeeper::ZooKeeperStore;
use crate::model::entry::Seal;
use crate::{BookieId, DigestType, EntryId, LedgerId, Quorum};

/// A ledger's shape, state and bookies, as of some moment.
#[derive(Clone, PartialEq, Eq)]
pub struct LedgerMetadata {
    pub(crate) id: LedgerId,
    pub(crate) quorum: Quorum,
    pub(crate) state: LedgerState,
    /// Never empty, with first entries that rise strictly.
    pub(crate) fragments: Vec<Fragment>,
    pub(crate) digest: DigestType,
    /// Absent only in ledgers older than BookKeeper 4.2.
    pub(crate) password: Option<Bytes>,
    pub(crate) custom: BTreeMap<String, Bytes>,
    pub(crate) format: MetadataFormat,
    /// Milliseconds since the epoch, if the record holds them.
    pub(crate) created: Option<i64>,
    /// A random number by which the creator recognises its own record after a lost reply.
    pub(crate) creator_token: Option<i64>,
}

/// Whether a ledger can still grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LedgerState {
    /// Its writer may append, if it is still alive.
    Open,
    /// Some client has begun to recover it. Any client can finish that.
    InRecovery,
    /// Its end is settled for good.
    Closed {
        /// `None` if the ledger is empty.
        last_entry: Option<EntryId>,
        /// The payload bytes of all entries.
        length: u64,
    },
}

/// A run of entries that is striped over one ensemble. It ends where the next begins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "segment")]
pub struct Fragment {
    /// The first entry of the run.
    pub first_entry: EntryId,
    /// The bookies, in the order of the stripe.
    pub ensemble: Vec<BookieId>,
}

/// Bookies that take the place of others, from one entry on.
#[derive(Clone, Debug)]
pub(crate) struct Replacement {
    pub(crate) first_entry: EntryId,
    /// Pairs of the bookie that leaves and the one that comes.
    pub(crate) swaps: Vec<(BookieId, BookieId)>,
}

impl LedgerMetadata {
    /// An open ledger with no password, the default digest and no custom metadata.
    pub(crate) fn new(id: LedgerId, quorum: Quorum, ensemble: Vec<BookieId>) -> Self {
        Self {
            id,
            quorum,
            state: LedgerState::Open,
            fragments: vec![Fragment { first_entry: EntryId(0), ensemble }],
            digest: DigestType::default(),
            password: Some(Bytes::new()),
            custom: BTreeMap::new(),
            format: MetadataFormat::default(),
            created: None,
            creator_token: None,
        }
    }

    /// The ledger's id.
    pub fn id(&self) -> LedgerId {
        self.id
    }

    /// The ensemble size, write quorum and ack quorum.
    pub fn quorum(&self) -> Quorum {
        self.quorum
    }

    /// Open, in recovery or closed.
    pub fn state(&self) -> LedgerState {
        self.state
    }

    /// Whether the ledger's end is settled.
    pub fn is_closed(&self) -> bool {
        matches!(self.state, LedgerState::Closed { .. })
    }

    /// The last entry, once the ledger is closed and unless it is empty.
    pub fn last_entry(&self) -> Option<EntryId> {
        self.end().and_then(EntryId::from_wire)
    }

    /// The payload bytes of all entries, once the ledger is closed.
    pub fn length(&self) -> Option<u64> {
        match self.state {
            LedgerState::Closed { length, .. } => Some(length),
            LedgerState::Open | LedgerState::InRecovery => None,
        }
    }

    /// The ensembles that the ledger has had, oldest first.
    pub fn fragments(&self) -> &[Fragment] {
        &self.fragments
    }

    /// The check that the entries carry.
    pub fn digest(&self) -> DigestType {
        self.digest
    }

    /// What the creator attached.
    pub fn custom_metadata(&self) -> &BTreeMap<String, Bytes> {
        &self.custom
    }

    /// How the record is encoded in ZooKeeper.
    pub fn format(&self) -> MetadataFormat {
        self.format
    }

    /// When the ledger was created, by its creator's clock. Java records that only on request.
    pub fn created(&self) -> Option<SystemTime> {
        let millis = u64::try_from(self.created?).ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
    }

    /// The bookies that `entry` was sent to.
    pub fn bookies_of(&self, entry: EntryId) -> impl Iterator<Item = &BookieId> {
        let ensemble = &self.fragments[self.fragment_index(entry)].ensemble;
        self.quorum.write_set(entry.wire()).map(move |position| &ensemble[position])
    }

    /// The last entry that shares a fragment with `entry`, unless that is the last fragment.
    pub(crate) fn fragment_end(&self, entry: EntryId) -> Option<i64> {
        let next = self.fragments.get(self.fragment_index(entry) + 1)?;
        Some(next.first_entry.wire() - 1)
    }

    fn fragment_index(&self, entry: EntryId) -> usize {
        self.fragments.partition_point(|fragment| fragment.first_entry <= entry).saturating_sub(1)
    }

    pub(crate) fn last_fragment(&self) -> &Fragment {
        self.fragments.last().expect("a ledger has at least one fragment")
    }

    /// The last entry of a closed ledger, or -1 if it is empty.
    pub(crate) fn end(&self) -> Option<i64> {
        match self.state {
            LedgerState::Closed { last_entry, .. } => Some(last_entry.map_or(-1, EntryId::wire)),
            LedgerState::Open | LedgerState::InRecovery => None,
        }
    }

    /// The highest entry that the metadata alone proves to be confirmed: a writer starts a
    /// fragment right after the last entry that it has acknowledged.
    pub(crate) fn confirmed(&self) -> i64 {
        self.end().unwrap_or_else(|| self.last_fragment().first_entry.wire() - 1)
    }

    /// Seals and verifies this ledger's entries with the password on record.
    pub(crate) fn seal(&self) -> Seal {
        Seal::new(self.id, self.digest, self.password.as_deref().unwrap_or_default())
    }

    /// Starts a fragment in which bookies are swapped. Applying it again changes nothing.
    pub(crate) fn replace(&mut self, replacement: &Replacement) {
        let last = self.last_fragment();
        let mut ensemble = last.ensemble.clone();
        for (old, new) in &replacement.swaps {
            let position = ensemble.iter().position(|bookie| bookie == old);
            if let Some(position) = position.filter(|_| !ensemble.contains(new)) {
                ensemble[position] = new.clone();
            }
        }
        if ensemble == last.ensemble {
            return;
        }
        let first_entry = replacement.first_entry.max(last.first_entry);
        if first_entry == last.first_entry {
            self.fragments.pop();
        }
        self.fragments.push(Fragment { first_entry, ensemble });
    }
}

impl fmt::Debug for LedgerMetadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LedgerMetadata")
            .field("id", &self.id)
            .field("quorum", &self.quorum)
            .field("state", &self.state)
            .field("fragments", &self.fragments)
            .field("digest", &self.digest)
            .field("custom", &self.custom)
            .field("format", &self.format)
            .finish_non_exhaustive()
    }
}
