//! What journals and entry logs hold.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use bytes::{Buf, Bytes};

use super::Result;
use super::entry_log::EntryLog;
use super::journal::Journal;
use super::source::Source;
use crate::model::entry::Seal;
use crate::{DigestType, EntryId, LedgerId};

/// Special entry ids, which mark the journal records that are not entries.
const KEY: i64 = -0x1000;
const FENCE: i64 = -0x2000;
const EXPLICIT_LAC: i64 = -0x8000;

/// The records of a journal or an entry log, in the order of the file. An error is the last item.
pub struct Records {
    source: Source,
    framing: Framing,
    /// For each ledger, the digest type that an earlier entry has matched.
    seals: BTreeMap<LedgerId, (DigestType, Seal)>,
    /// The offset of the first entry that did not match its ledger's digest type.
    first_mismatch: Option<u64>,
    is_over: bool,
}

enum Framing {
    Journal(Journal),
    EntryLog(EntryLog),
}

/// One record of a journal or an entry log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Where the four bytes of its length lie in the file.
    pub offset: u64,
    /// The bytes that follow those.
    pub size: u64,
    /// The ledger that it belongs to.
    pub ledger: LedgerId,
    /// What it says.
    pub content: Content,
}

/// What a record says about its ledger. Entry logs hold only entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// An entry.
    Entry {
        /// Its id.
        id: EntryId,
        /// Its writer's last add confirmed when it was sent.
        confirmed: Option<EntryId>,
        /// Whether it matches its digest.
        check: Check,
        /// The payload. Unless the check has passed, the digest is still in front of it.
        data: Bytes,
    },
    /// The ledger's master key, which is left out as it grants access to the ledger.
    Key,
    /// The ledger was fenced.
    Fence,
    /// The writer announced this last add confirmed, with no entry.
    Confirmed(Option<EntryId>),
}

/// Whether an entry matches its digest. The files do not say which kind a ledger has, so each is
/// tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// It matches a digest of this kind.
    Passed(DigestType),
    /// It does not match the kind that an earlier entry of its ledger did.
    Failed,
    /// No digest type has matched so far. Either the ledger has no digest, or it has an HMAC with a
    /// password, or this is its first entry in the file and is damaged.
    Unknown,
}

impl Records {
    /// Opens a journal, which is a `.txn` file.
    #[doc(alias = "readjournal")]
    pub fn of_journal(path: impl AsRef<Path>) -> Result<Self> {
        Self::journal(Source::open(path.as_ref())?)
    }

    /// Opens an entry log, which is a `.log` file.
    #[doc(alias = "readlog")]
    pub fn of_entry_log(path: impl AsRef<Path>) -> Result<Self> {
        Self::entry_log(Source::open(path.as_ref())?)
    }

    pub(super) fn journal(mut source: Source) -> Result<Self> {
        Ok(Self::new(Framing::Journal(Journal::start(&mut source)?), source))
    }

    pub(super) fn entry_log(mut source: Source) -> Result<Self> {
        Ok(Self::new(Framing::EntryLog(EntryLog::start(&mut source)?), source))
    }

    fn new(framing: Framing, source: Source) -> Self {
        Self { source, framing, seals: BTreeMap::new(), first_mismatch: None, is_over: false }
    }

    fn read(&mut self) -> Result<Option<Record>> {
        let next = match &self.framing {
            Framing::Journal(journal) => journal.next(&mut self.source)?,
            Framing::EntryLog(log) => log.next(&mut self.source)?,
        };
        let Some((offset, stored)) = next else {
            let reason = "the entry does not match its digest";
            return self.first_mismatch.map_or(Ok(None), |at| Err(self.source.damaged(at, reason)));
        };
        let decoded = self.decode(&stored);
        if matches!(decoded, None | Some((_, Content::Entry { check: Check::Failed, .. }))) {
            // Bookies fill a file with zeros before they write to it. So a write that a crash has
            // cut short ends in zeros, and not at the end of the file.
            let is_journal = matches!(self.framing, Framing::Journal(_));
            let may_be_torn = stored.ends_with(&[0]) && (is_journal || self.source.left() > 0);
            if may_be_torn && self.source.next_data()?.is_none() {
                return Err(self.source.torn(offset, "the last record ends in unwritten space"));
            }
            self.first_mismatch.get_or_insert(offset);
        }
        let (ledger, content) =
            decoded.ok_or_else(|| self.source.damaged(offset, "the record is of no known kind"))?;
        Ok(Some(Record { offset, size: stored.len() as u64, ledger, content }))
    }

    fn decode(&mut self, stored: &Bytes) -> Option<(LedgerId, Content)> {
        let mut rest = stored.clone();
        let ledger = LedgerId(rest.try_get_i64().ok()?.try_into().ok()?);
        let content = match rest.try_get_i64().ok()? {
            KEY => Content::Key,
            FENCE => Content::Fence,
            // The length of the announcement and the ledger's id come first.
            EXPLICIT_LAC => Content::Confirmed(EntryId::from_wire(rest.get(12..20)?.get_i64())),
            id => {
                let id = EntryId::from_wire(id)?;
                let confirmed = EntryId::from_wire(rest.try_get_i64().ok()?);
                let _ledger_length = rest.try_get_i64().ok()?;
                let (check, payload) = self.check(ledger, stored);
                Content::Entry { id, confirmed, check, data: payload.unwrap_or(rest) }
            }
        };
        Some((ledger, content))
    }

    fn check(&mut self, ledger: LedgerId, stored: &Bytes) -> (Check, Option<Bytes>) {
        let open = |seal: &Seal| Some(seal.verify_any(stored.clone()).ok()?.into_payload());
        if let Some((digest, seal)) = self.seals.get(&ledger) {
            let payload = open(seal);
            return (
                if payload.is_some() { Check::Passed(*digest) } else { Check::Failed },
                payload,
            );
        }
        for digest in [DigestType::Crc32c, DigestType::Crc32, DigestType::Hmac] {
            let seal = Seal::new(ledger, digest, b"");
            if let Some(payload) = open(&seal) {
                self.seals.insert(ledger, (digest, seal));
                return (Check::Passed(digest), Some(payload));
            }
        }
        (Check::Unknown, None)
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = if self.is_over { None } else { self.read().transpose() };
        self.is_over = !matches!(next, Some(Ok(_)));
        next
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Records").field(&self.source).finish()
    }
}
