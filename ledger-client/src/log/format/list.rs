//! The znodes that list a log's ledgers: one head, and full pages that never change.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{FormatError, MAX_NUMBER, Producers, check_version, require, token};
use crate::LedgerId;

const MAGIC: &str = "curator-log ";

/// How many ledgers a page of a new log holds. Each roll rewrites up to this many, at about 50
/// bytes each.
const PAGE_SIZE: u64 = 128;
const MAX_PAGE_SIZE: u64 = 4096;

/// A boundary between two ledgers. None of its fields ever falls along the log, so a binary search
/// works on each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub(in crate::log) struct Mark {
    /// How many records lie before it.
    pub(in crate::log) position: u64,
    /// The length of the ledgers before it.
    pub(in crate::log) bytes: u64,
    /// The latest time among the last entries of those ledgers.
    pub(in crate::log) time: u64,
}

impl Mark {
    const MAX: Self = Self { position: MAX_NUMBER, bytes: MAX_NUMBER, time: MAX_NUMBER };

    /// The end of a ledger that starts here.
    pub(in crate::log) fn advanced(self, position: u64, length: u64, time: u64) -> Self {
        Self { position, bytes: self.bytes.saturating_add(length), time: self.time.max(time) }
    }

    fn is_at_most(self, other: Self) -> bool {
        self.position <= other.position && self.bytes <= other.bytes && self.time <= other.time
    }
}

impl From<[u64; 3]> for Mark {
    fn from([position, bytes, time]: [u64; 3]) -> Self {
        Self { position, bytes, time }
    }
}

impl From<Mark> for [u64; 3] {
    fn from(mark: Mark) -> Self {
        [mark.position, mark.bytes, mark.time]
    }
}

/// A closed ledger in its place in the log.
#[derive(Clone, Copy, Debug)]
pub(in crate::log) struct Closed {
    /// How many ledgers the log has had before it.
    pub(in crate::log) number: u64,
    pub(in crate::log) ledger: LedgerId,
    pub(in crate::log) start: Mark,
    pub(in crate::log) end: Mark,
}

/// A run of closed ledgers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Page {
    pub(in crate::log) start: Mark,
    /// Each ledger's id and end.
    pub(in crate::log) ledgers: Vec<(u64, Mark)>,
}

impl Page {
    /// Reads a page's znode.
    pub fn decode(data: &[u8]) -> Result<Self, FormatError> {
        let (_, page): (_, Self) = decode(data)?;
        page.check().map(|()| page)
    }

    /// The data of the page's znode.
    pub fn encode(&self) -> Vec<u8> {
        encode(1, self)
    }

    pub(in crate::log) fn end(&self) -> Mark {
        self.ledgers.last().map_or(self.start, |(_, end)| *end)
    }

    /// The page's ledgers, given the number of its first.
    pub(in crate::log) fn closed(&self, first: u64) -> impl Iterator<Item = Closed> {
        (first..).zip(&self.ledgers).scan(self.start, |start, (number, &(ledger, end))| {
            let start = std::mem::replace(start, end);
            Some(Closed { number, ledger: LedgerId(ledger), start, end })
        })
    }

    fn check(&self) -> Result<(), FormatError> {
        let rises = self.closed(0).all(|ledger| ledger.start.is_at_most(ledger.end));
        require(rises && self.end().is_at_most(Mark::MAX), "the log's ledgers are out of order")
    }
}

/// The one znode of a log that changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    /// A random id that distinguishes this log from earlier logs at the same path.
    pub(in crate::log) id: String,
    /// The instance id of the cluster that the ledger ids belong to.
    pub(in crate::log) cluster: String,
    /// The token of the only writer that may add ledgers.
    pub(in crate::log) writer: String,
    pub(in crate::log) deleting: bool,
    pub(in crate::log) page_size: u64,
    /// How many pages have ever been filled.
    pub(in crate::log) pages: u64,
    /// Ledgers with a lower number have been deleted.
    pub(in crate::log) deleted: u64,
    /// Ledgers with a lower number have been truncated, though they may not be deleted yet.
    pub(in crate::log) first: u64,
    /// Where the ledger numbered `first` starts.
    pub(in crate::log) start: Mark,
    /// The page that is not full yet.
    pub(in crate::log) recent: Page,
    /// The newest ledger, until its end is stored in `recent`.
    pub(in crate::log) open: Option<u64>,

    // If any of the following fields differs from its default, the head is written in version 2.
    /// Whether the log's entries may be of version 2.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(in crate::log) extended: bool,
    /// Set while an import is filling the log. No other client may use it until then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(in crate::log) importing: bool,
    /// The producers at the end of the closed ledgers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(in crate::log) producers: Producers,
    /// Each cursor's name, and the id in the name of its znode.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(in crate::log) cursors: BTreeMap<String, String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn is_token(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Head {
    pub(in crate::log) fn new(cluster: String) -> Self {
        Self {
            id: token(),
            cluster,
            writer: String::new(),
            deleting: false,
            page_size: PAGE_SIZE,
            pages: 0,
            deleted: 0,
            first: 0,
            start: Mark::default(),
            recent: Page::default(),
            open: None,
            extended: false,
            importing: false,
            producers: Producers::new(),
            cursors: BTreeMap::new(),
        }
    }

    /// Whether the znode starts as a log's does, whatever follows.
    pub(in crate::log) fn is_marked(data: &[u8]) -> bool {
        data.starts_with(MAGIC.as_bytes())
    }

    /// Reads a head's znode.
    pub fn decode(data: &[u8]) -> Result<Self, FormatError> {
        let (version, head): (_, Self) = decode(data)?;
        require(head.version() <= version, "it has fields that its version lacks")?;
        head.recent.check()?;
        let is_hex = is_token(&head.id) && head.cursors.values().all(|id| is_token(id));
        require(is_hex, "an id in it is not 32 hexadecimal digits")?;
        let is_paged = (head.recent.ledgers.len() as u64) < head.page_size
            && head.page_size <= MAX_PAGE_SIZE
            && head.pages <= MAX_NUMBER / MAX_PAGE_SIZE;
        require(is_paged, "the size or number of the log's pages is out of range")?;
        let starts_within = head.deleted <= head.first
            && head.first <= head.closed()
            && head.start.is_at_most(head.end());
        require(starts_within, "the log starts outside its ledgers")?;
        Ok(head)
    }

    /// The data of the head's znode.
    pub fn encode(&self) -> Vec<u8> {
        encode(self.version(), self)
    }

    /// The oldest format version that can hold this head. Using it lets older clients work with the
    /// log until it needs a newer feature.
    fn version(&self) -> u64 {
        let has_names = !self.producers.is_empty() || !self.cursors.is_empty();
        if self.extended || self.importing || has_names { 2 } else { 1 }
    }

    /// The log's id as a number.
    pub(in crate::log) fn identity(&self) -> u128 {
        u128::from_str_radix(&self.id, 16).expect("the id is checked when it is read")
    }

    /// How many ledgers the log has ever closed. This is also the number of the open ledger.
    pub(in crate::log) fn closed(&self) -> u64 {
        self.pages * self.page_size + self.recent.ledgers.len() as u64
    }

    /// The end of the closed ledgers, and the start of the open one.
    pub(in crate::log) fn end(&self) -> Mark {
        self.recent.end()
    }

    pub(in crate::log) fn open_ledger(&self) -> Option<LedgerId> {
        self.open.map(LedgerId)
    }

    /// Takes out the recent ledgers if they fill a page.
    pub(in crate::log) fn turn_page(&mut self) -> Option<Page> {
        (self.recent.ledgers.len() as u64 == self.page_size).then(|| {
            let next = Page { start: self.end(), ledgers: Vec::new() };
            self.pages += 1;
            std::mem::replace(&mut self.recent, next)
        })
    }
}

/// The znode of a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    /// The next record that the cursor's consumer needs.
    pub(in crate::log) position: u64,
}

impl Place {
    /// Reads a cursor's znode.
    pub fn decode(data: &[u8]) -> Result<Self, FormatError> {
        decode(data).map(|(_, place)| place)
    }

    /// The data of the cursor's znode.
    pub fn encode(&self) -> Vec<u8> {
        encode(2, self)
    }
}

fn encode(version: u64, body: &impl Serialize) -> Vec<u8> {
    let mut data = format!("{MAGIC}{version}\n").into_bytes();
    serde_json::to_writer(&mut data, body).expect("numbers and strings have a JSON form");
    data
}

/// Checks the version in the first line before parsing the rest, because a later version may not
/// use JSON.
fn decode<T: DeserializeOwned>(data: &[u8]) -> Result<(u64, T), FormatError> {
    let mut parts = data.splitn(2, |&byte| byte == b'\n');
    let version = parts
        .next()
        .and_then(|line| str::from_utf8(line).ok()?.strip_prefix(MAGIC)?.trim().parse().ok())
        .ok_or_else(|| FormatError::Malformed("it is not part of a log".into()))?;
    check_version(version)?;
    let body = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(|error| {
        FormatError::Malformed(format!("it is damaged: {}", error.to_string().escape_debug()))
    })?;
    Ok((version, body))
}
