use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes};

/// The entry id that stands for a ledger's last entry on this bookie.
pub(super) const LAST: i64 = -1;

/// What one bookie knows of its ledgers: the model behind the embedded bookie and the simulators.
///
/// A ledger is created by the first add, fence or explicit confirmation that names it. The key (a
/// hash of the password) in that request becomes the ledger's key. The ledger is then open or
/// fenced, until it is garbage-collected.
///
/// - A fenced ledger takes only recovery adds.
/// - The first copy of an entry stays. Digests are not checked.
/// - The last add confirmed only rises, except in a [restart](Self::restart).
#[derive(Debug, Default)]
pub struct BookieStore {
    ledgers: BTreeMap<i64, Ledger>,
    /// Ledgers that were fenced when they were collected. A bookie keeps these in memory only.
    collected_while_fenced: BTreeSet<i64>,
}

#[derive(Debug, Default)]
struct Ledger {
    key: Vec<u8>,
    entries: BTreeMap<i64, Bytes>,
    unsynced: BTreeSet<i64>,
    explicit_lac: Option<Bytes>,
    /// The highest last add confirmed in any entry or explicit record.
    confirmed: Option<i64>,
    is_fenced: bool,
}

/// How an entry is added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddMode {
    /// It is on the disk when it is acknowledged.
    Synced,
    /// It is on the disk only after a [force](BookieStore::force).
    Deferred,
    /// It is synced, and passes a fence.
    Recovery,
}

/// Why a bookie does not do what it is asked. The values are the status codes of protocol v3.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// It knows nothing of the ledger.
    NoLedger = 402,
    /// It knows the ledger, but not the entry.
    NoEntry = 403,
    /// The request makes no sense.
    BadRequest = 404,
    /// Its storage reported an error.
    Io = 501,
    /// The key is not the ledger's.
    Unauthorized = 502,
    /// It does not speak that version of the protocol.
    BadVersion = 503,
    /// The ledger is fenced.
    Fenced = 504,
    /// It takes no writes.
    ReadOnly = 505,
    /// Its queue is full.
    TooManyRequests = 506,
}

/// What a bookie loses in a restart. If only its process is killed, it loses nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct Loss {
    /// Deferred entries that were not forced, as in a power cut. Explicit confirmations go too,
    /// since older journal formats do not hold them.
    pub unsynced: bool,
    /// Every fence. A real bookie can lose one, since it may answer before its journal has it.
    pub fences: bool,
}

impl BookieStore {
    /// Stores an entry, whose header names its ledger, its id and the writer's last add confirmed.
    pub fn add(&mut self, key: &[u8], entry: Bytes, mode: AddMode) -> Result<(), Refusal> {
        let [ledger, id, confirmed] = numbers(&entry)?;
        let ledger = self.unlock(ledger, key, Refusal::Fenced)?;
        if ledger.is_fenced && mode != AddMode::Recovery {
            return Err(Refusal::Fenced);
        }
        if mode != AddMode::Deferred {
            ledger.unsynced.remove(&id);
        } else if !ledger.entries.contains_key(&id) {
            ledger.unsynced.insert(id);
        }
        ledger.entries.entry(id).or_insert(entry);
        ledger.confirmed = ledger.confirmed.max(Some(confirmed));
        Ok(())
    }

    /// Stores an explicit confirmation, whose body names its ledger and the last add confirmed.
    /// A fence does not stop it.
    pub fn confirm(&mut self, key: &[u8], body: Bytes) -> Result<(), Refusal> {
        let [ledger, confirmed] = numbers(&body)?;
        let ledger = self.unlock(ledger, key, Refusal::NoLedger)?;
        ledger.explicit_lac = Some(body);
        ledger.confirmed = ledger.confirmed.max(Some(confirmed));
        Ok(())
    }

    /// Fences a ledger, even one that this bookie has never seen.
    pub fn fence(&mut self, ledger: i64, key: &[u8]) -> Result<(), Refusal> {
        self.unlock(ledger, key, Refusal::NoLedger)?.is_fenced = true;
        Ok(())
    }

    /// Syncs a ledger's deferred entries.
    pub fn force(&mut self, ledger: i64) {
        if let Some(ledger) = self.ledgers.get_mut(&ledger) {
            ledger.unsynced.clear();
        }
    }

    /// An entry, or for the id -1 the last one that this bookie has.
    pub fn read(&self, ledger: i64, entry: i64) -> Result<Bytes, Refusal> {
        let entries = &self.ledger(ledger)?.entries;
        let found = if entry == LAST { entries.values().next_back() } else { entries.get(&entry) };
        found.cloned().ok_or(Refusal::NoEntry)
    }

    /// Up to `count` consecutive entries whose reply fits in `max_bytes`, and at least the first.
    pub fn read_batch(
        &self,
        ledger: i64,
        first: i64,
        count: usize,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, Refusal> {
        const REPLY_HEADER: usize = 36;
        let framed = |entry: &Bytes| 4 + entry.len();
        let head = self.read(ledger, first)?;
        let mut room = max_bytes.saturating_sub(REPLY_HEADER + framed(&head));
        // A bookie expects the others to be as large as the first, and reads no more than would fit.
        let others = count.saturating_sub(1).min(room / framed(&head));
        let ids = (first..=i64::MAX).skip(1).take(others);
        let rest = ids.map_while(|id| {
            let entry = self.read(ledger, id).ok()?;
            room = room.checked_sub(framed(&entry))?;
            Some(entry)
        });
        Ok([head].into_iter().chain(rest).collect())
    }

    /// The highest last add confirmed that this bookie has been told.
    pub fn confirmed(&self, ledger: i64) -> Result<i64, Refusal> {
        self.ledger(ledger)?.confirmed.ok_or(Refusal::NoEntry)
    }

    /// The reply to a long poll. It has the last add confirmed. If that is above `previous` and
    /// this bookie holds the entry after `previous`, it also has that entry.
    pub fn poll(&self, ledger: i64, previous: i64) -> Result<(i64, Option<Bytes>), Refusal> {
        let confirmed = self.confirmed(ledger)?;
        Ok((
            confirmed,
            (confirmed > previous).then(|| self.read(ledger, previous + 1).ok()).flatten(),
        ))
    }

    /// The body of the latest explicit confirmation.
    pub fn explicit_lac(&self, ledger: i64) -> Option<Bytes> {
        self.ledgers.get(&ledger)?.explicit_lac.clone()
    }

    /// The ids of a ledger's entries, in order.
    pub(crate) fn entries(&self, ledger: i64) -> Result<impl Iterator<Item = i64>, Refusal> {
        Ok(self.ledger(ledger)?.entries.keys().copied())
    }

    /// Whether the entry is here and would survive a power cut.
    pub fn has_synced(&self, ledger: i64, entry: i64) -> bool {
        self.ledgers.get(&ledger).is_some_and(|ledger| {
            ledger.entries.contains_key(&entry) && !ledger.unsynced.contains(&entry)
        })
    }

    /// The ids of all ledgers, in order.
    pub(crate) fn ledgers(&self) -> impl Iterator<Item = i64> {
        self.ledgers.keys().copied()
    }

    /// Forgets a ledger whose metadata is gone. If it was fenced, it takes no more writes until the
    /// next restart.
    pub(crate) fn collect(&mut self, ledger: i64) {
        if self.ledgers.remove(&ledger).is_some_and(|ledger| ledger.is_fenced) {
            self.collected_while_fenced.insert(ledger);
        }
    }

    /// Keeps only what a bookie finds on its disks when it starts again.
    pub fn restart(&mut self, loss: Loss) {
        self.collected_while_fenced.clear();
        for ledger in self.ledgers.values_mut() {
            ledger.is_fenced &= !loss.fences;
            if loss.unsynced {
                for id in std::mem::take(&mut ledger.unsynced) {
                    ledger.entries.remove(&id);
                }
                ledger.explicit_lac = None;
            }
            // A bookie keeps the last add confirmed only in memory, and rebuilds it from the
            // entries. So after a restart, long polls do not see an explicit confirmation.
            let headers = ledger.entries.values().flat_map(|entry| numbers(entry));
            ledger.confirmed = headers.map(|[_, _, confirmed]| confirmed).max();
        }
    }

    fn ledger(&self, id: i64) -> Result<&Ledger, Refusal> {
        self.ledgers.get(&id).ok_or(Refusal::NoLedger)
    }

    /// Finds or creates a ledger, and checks the request's key. Fails with `if_collected` if the
    /// ledger was fenced and has since been garbage-collected.
    fn unlock(
        &mut self,
        id: i64,
        key: &[u8],
        if_collected: Refusal,
    ) -> Result<&mut Ledger, Refusal> {
        if self.collected_while_fenced.contains(&id) {
            return Err(if_collected);
        }
        let new = || Ledger { key: key.to_vec(), ..Ledger::default() };
        let ledger = self.ledgers.entry(id).or_insert_with(new);
        if ledger.key == key { Ok(ledger) } else { Err(Refusal::Unauthorized) }
    }
}

/// The numbers that an entry or an explicit confirmation starts with.
pub(super) fn numbers<const N: usize>(body: &[u8]) -> Result<[i64; N], Refusal> {
    let mut header = body.get(..N * 8).ok_or(Refusal::BadRequest)?;
    Ok([(); N].map(|()| header.get_i64()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &mut BookieStore, id: i64, mode: AddMode) -> Result<(), Refusal> {
        store.add(b"key", [7, id, id - 1].map(i64::to_be_bytes).concat().into(), mode)
    }

    #[test]
    fn a_restart_loses_only_what_it_is_told_to() {
        let mut store = BookieStore::default();
        add(&mut store, 0, AddMode::Deferred).unwrap();
        store.force(7);
        add(&mut store, 1, AddMode::Synced).unwrap();
        add(&mut store, 1, AddMode::Deferred).unwrap();
        add(&mut store, 2, AddMode::Deferred).unwrap();
        store.fence(7, b"key").unwrap();

        store.restart(Loss::default());
        assert!(store.entries(7).unwrap().eq(0..3));
        store.restart(Loss { unsynced: true, fences: false });
        assert!(store.entries(7).unwrap().eq(0..2));
        assert_eq!(store.confirmed(7), Ok(0));
        assert_eq!(add(&mut store, 2, AddMode::Synced), Err(Refusal::Fenced));
        store.restart(Loss { unsynced: false, fences: true });
        assert_eq!(add(&mut store, 2, AddMode::Synced), Ok(()));
    }

    #[test]
    fn the_fence_of_a_collected_ledger_lasts_until_a_restart() {
        let mut store = BookieStore::default();
        store.fence(7, b"key").unwrap();
        store.collect(7);
        assert_eq!(add(&mut store, 0, AddMode::Recovery), Err(Refusal::Fenced));
        store.restart(Loss::default());
        assert_eq!(add(&mut store, 0, AddMode::Synced), Ok(()));
    }
}
