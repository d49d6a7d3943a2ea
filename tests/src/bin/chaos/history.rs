//! What every process records, and the files that hold it. `ChaosPeer.java` writes the same JSON.
//!
//! Each process appends to a part of its own, with one unbuffered write for each record, so SIGKILL
//! can cost it no more than the record that it was writing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::Result;

/// Microseconds on the machine's monotonic clock, which Java's `nanoTime` reads too.
pub(crate) type Time = u64;

/// The paths and `mzxid`s of a tree.
pub(crate) type Nodes = BTreeMap<String, i64>;

/// The session timeout of all clients.
pub(crate) const SESSION_TIMEOUT: Duration = Duration::from_secs(5);

const PART: &str = "part";

pub(crate) fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) at: Time,
    /// The process. A client that is started again has a new name.
    pub(crate) by: String,
    pub(crate) event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// A run begins.
    Seeded(u64),
    /// All clients work, and the faults begin.
    Unleashed,
    /// The last fault has ended.
    Calmed,
    /// All servers are up again.
    Healed,
    Fault {
        kind: String,
        target: String,
    },
    Killed(String),
    /// The session may be closed from outside from now on.
    Evicting(i64),
    /// The session has certainly been closed.
    Evicted(i64),

    /// A client has started, and will do this work until it is killed.
    Joined(Vec<Work>),
    /// An operation is about to be sent. What it adds to a `stream` is its own name.
    Began {
        op: String,
        work: Work,
        stream: Option<String>,
        token: Option<i64>,
    },
    /// `position` is an entry's id, a record's position or a counter's new value.
    Ended {
        op: String,
        verdict: Verdict,
        position: Option<u64>,
        error: Option<String>,
    },
    Held(Hold),
    /// A Java consumer was handed this item.
    Consumed(String),
    /// A reader saw `values` from position `first` on; with `is_whole`, and then the closed end.
    Read {
        stream: String,
        first: u64,
        values: Vec<String>,
        is_whole: bool,
    },
    /// A node's `mzxid` on the server, then in a cache after `sync`, then on the server again.
    Compared {
        path: String,
        before: Option<i64>,
        cached: Option<i64>,
        after: Option<i64>,
    },

    /// What a cache holds, and what its events add up to.
    Cached {
        snapshot: Nodes,
        replayed: Nodes,
    },
    /// What the server holds once all writers rest.
    Served(Nodes),
    /// All that a stream holds in the end.
    Stored {
        stream: String,
        values: Vec<String>,
    },
    /// The counter's last value.
    Counted(u64),
    /// What is still there after everything was dropped.
    Left(Remains, Vec<String>),
    /// A process panicked or ended by itself, or something could not be read in the end.
    Broke(String),
}

/// A time throughout which a client believed that it held a lock.
///
/// `from` is read after the acquisition, and `until` before a check that said "held". A loss is
/// final, so no pause, at whatever instruction, can make this longer than the belief was.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub(crate) op: String,
    pub(crate) lock: Work,
    /// How much of the lock's [capacity](Work::capacity) it takes.
    pub(crate) weight: u32,
    pub(crate) token: Option<i64>,
    /// `None` for Java holders, whose checks go to the server.
    pub(crate) session: Option<i64>,
    pub(crate) from: Time,
    pub(crate) until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Work {
    Mutex,
    Election,
    RwLock,
    Semaphore,
    GuardedWrite,
    Increment,
    Put,
    Consume,
    TreeWrite,
    CacheSync,
    LedgerCreate,
    LedgerAppend,
    LedgerTail,
    LedgerRecovery,
    LogTakeover,
    LogAppend,
    LogTail,
}

impl Work {
    /// The weight that a lock's holders may have in all. An exclusive holder has all of it.
    pub(crate) fn capacity(self) -> u32 {
        match self {
            Self::Semaphore => 3,
            Self::RwLock => 1000,
            _ => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Confirmed,
    /// It had no effect, and never will.
    Failed,
    /// Also the verdict on an operation that never ended.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Remains {
    Nodes,
    Watches,
    Tasks,
    Sockets,
}

pub(crate) fn seed(history: &[Record]) -> Option<u64> {
    history.iter().find_map(|record| match record.event {
        Event::Seeded(seed) => Some(seed),
        _ => None,
    })
}

/// One process's end of the history.
#[derive(Debug)]
pub(crate) struct Recorder {
    pub(crate) name: String,
    file: File,
}

impl Recorder {
    pub(crate) fn path(folder: &Path, name: &str) -> PathBuf {
        folder.join(format!("{name}.{PART}"))
    }

    pub(crate) fn open(folder: &Path, name: &str) -> Result<Self> {
        let file = File::options().create(true).append(true).open(Self::path(folder, name))?;
        Ok(Self { name: name.into(), file })
    }

    pub(crate) fn record(&self, event: Event) {
        let record = Record { at: now(), by: self.name.clone(), event };
        let line = serde_json::to_string(&record).expect("a record is JSON") + "\n";
        (&self.file).write_all(line.as_bytes()).expect("the history can be written");
    }
}

/// The parts of a history, while they grow.
#[derive(Debug)]
pub(crate) struct Parts {
    folder: PathBuf,
    read: BTreeMap<PathBuf, u64>,
    records: Vec<Record>,
}

impl Parts {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), read: BTreeMap::new(), records: Vec::new() }
    }

    /// All records so far. Only those of one process are in order.
    pub(crate) fn catch_up(&mut self) -> Result<&[Record]> {
        for file in fs::read_dir(&self.folder)? {
            let path = file?.path();
            if path.extension().is_some_and(|ending| ending == PART) {
                let offset = self.read.entry(path.clone()).or_default();
                read_lines(&path, offset, &mut self.records)?;
            }
        }
        Ok(&self.records)
    }

    /// Replaces the parts with one file, in the order of time.
    pub(crate) fn merge_into(mut self, file: &Path) -> Result<Vec<Record>> {
        self.catch_up()?;
        self.records.sort_by_key(|record| record.at);
        let mut output = BufWriter::new(File::create(file)?);
        for record in &self.records {
            writeln!(output, "{}", serde_json::to_string(record)?)?;
        }
        output.flush()?;
        self.read.keys().try_for_each(fs::remove_file)?;
        Ok(self.records)
    }
}

pub(crate) fn load(file: &Path) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    read_lines(file, &mut 0, &mut records)?;
    Ok(records)
}

/// A last line without its end is still being written, or its writer was killed. It is left unread.
fn read_lines(path: &Path, offset: &mut u64, records: &mut Vec<Record>) -> Result<()> {
    let file = File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let (mut input, mut line) = (BufReader::new(file), Vec::new());
    input.seek(SeekFrom::Start(*offset))?;
    while input.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        let no_record =
            |error| format!("{} has no record at byte {offset}: {error}", path.display());
        records.push(serde_json::from_slice(&line).map_err(no_record)?);
        *offset += line.len() as u64;
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use curator_test::ScratchDir;

    use super::*;

    #[test]
    fn a_record_torn_by_a_kill_spoils_no_other() -> Result<()> {
        let dir = ScratchDir::new()?;
        let (killed, other) = (Recorder::open(dir.path(), "a")?, Recorder::open(dir.path(), "b")?);
        let mut parts = Parts::new(dir.path());
        killed.record(Event::Seeded(7));
        (&killed.file).write_all(br#"{"at":1"#)?;
        assert_eq!(parts.catch_up()?.len(), 1);
        other.record(Event::Healed);

        let file = dir.path().join("history.jsonl");
        parts.merge_into(&file)?;
        let history = load(&file)?;
        assert_eq!((history.len(), seed(&history)), (2, Some(7)));
        Ok(())
    }
}
