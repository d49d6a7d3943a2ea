//! What every process records, and the files that hold it. `ChaosPeer.java` writes the same JSON.
//!
//! Each process appends to a file of its own, called a *part*. It makes one unbuffered write for
//! each record, so SIGKILL loses at most the record that was being written.

use std::any::type_name;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{fmt, mem};

use rustix::time::{ClockId, clock_gettime};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Result, workloads};

/// Microseconds on the machine's monotonic clock, which Java's `nanoTime` reads too. In a
/// simulation, its true time.
pub type Time = u64;

/// The paths and `mzxid`s of a tree.
pub type Nodes = BTreeMap<String, i64>;

/// The session timeout of all clients, unless the history has another [planned](Event::Planned).
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(5);

const PART: &str = "part";

pub fn now() -> Time {
    if let Some(time) = curator_test::sim::now() {
        return time.as_micros() as Time;
    }
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub at: Time,
    /// The process. A client that is started again has a new name.
    pub by: String,
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// A run begins.
    Seeded(u64),
    /// The settings that the seed has chosen.
    Planned {
        session_timeout: Duration,
        description: String,
    },
    /// All clients work, and the faults begin.
    FaultsBegan,
    /// The last fault has ended.
    FaultsEnded,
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
    /// ZooKeeper's leader has expired the session. It was entitled to at `due`, and perhaps
    /// earlier.
    Expired {
        session: i64,
        due: Time,
    },
    /// What a simulated server did, for those who read the history.
    Remarked(String),

    /// A client has started, and will do this work until it is killed.
    Joined(Vec<Work>),
    /// An operation is about to be sent. If it has a `stream`, it appends its own name `op` to that
    /// stream.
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
    /// A consumer was handed this item, and may remove it without writing it to the journal.
    Consumed(String),
    /// A reader saw `values` from position `first` on. With `is_whole`, it then reached the end of
    /// a closed ledger.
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

    /// A value of a workload's own type.
    Noted {
        kind: String,
        note: serde_json::Value,
    },

    /// A client has stopped its work, as it was told to.
    Resting,
    /// What a cache holds, and the tree that results from replaying its events.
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
/// `from` is read from the clock after the lock was taken. `until` is read before a check that said
/// "held". A guard that is lost never comes back, so the client believed that it held the lock for
/// this whole time, wherever its process was paused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub op: String,
    pub lock: Work,
    /// How much of the lock's [capacity](Work::capacity) it takes.
    pub weight: u32,
    pub token: Option<i64>,
    /// `None` for Java holders, whose checks go to the server.
    pub session: Option<i64>,
    pub from: Time,
    pub until: Time,
    /// When the guard's lease would end if it were not renewed, as the guard itself said at
    /// `until`.
    pub promised: Option<Time>,
}

/// A kind of operation. Each workload names its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Work(pub &'static str);

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl<'de> Deserialize<'de> for Work {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        let name = String::deserialize(input)?;
        let mut known = workloads::ALL.iter().flat_map(|workload| workload.works());
        let unknown = || D::Error::custom(format!("no workload does {name:?}"));
        known.find(|work| work.0 == name).ok_or_else(unknown)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Confirmed,
    /// It had no effect, and never will.
    Failed,
    /// It may or may not have had an effect. An operation that never ended also gets this verdict.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remains {
    Nodes,
    Watches,
    Tasks,
    Sockets,
}

pub fn seed(history: &[Record]) -> Option<u64> {
    history.iter().find_map(|record| match record.event {
        Event::Seeded(seed) => Some(seed),
        _ => None,
    })
}

/// The notes of type `T` in `history`, each with its record.
pub fn notes<T: DeserializeOwned>(history: &[Record]) -> impl Iterator<Item = (&Record, T)> {
    history.iter().filter_map(|record| match &record.event {
        Event::Noted { kind, note } if kind == kind_of::<T>() => {
            Some((record, T::deserialize(note).expect("a note has the form of its type")))
        }
        _ => None,
    })
}

/// A type's name and that of its module, so that each workload can name its notes freely.
fn kind_of<T>() -> &'static str {
    type_name::<T>().trim_start_matches("tests::trial::workloads::")
}

/// Writes one process's records.
#[derive(Debug)]
pub struct Recorder {
    pub name: String,
    sink: Sink,
}

#[derive(Debug)]
enum Sink {
    File(File),
    Memory(Sender<Record>),
}

impl Recorder {
    pub fn path(folder: &Path, name: &str) -> PathBuf {
        folder.join(format!("{name}.{PART}"))
    }

    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let file = File::options().create(true).append(true).open(Self::path(folder, name))?;
        Ok(Self { name: name.into(), sink: Sink::File(file) })
    }

    /// A recorder for a simulated process. `sender` comes from [`HistoryReader::in_memory`].
    pub fn in_memory(sender: &Sender<Record>, name: &str) -> Self {
        Self { name: name.into(), sink: Sink::Memory(sender.clone()) }
    }

    pub fn record(&self, event: Event) {
        let record = Record { at: now(), by: self.name.clone(), event };
        match &self.sink {
            Sink::File(file) => {
                let line = serde_json::to_string(&record).expect("a record is JSON") + "\n";
                (&*file).write_all(line.as_bytes()).expect("the history can be written");
            }
            Sink::Memory(sender) => _ = sender.send(record),
        }
    }

    /// Records a value of a workload's own type, which [`notes`] finds again.
    pub fn note<T: Serialize>(&self, note: &T) {
        let note = serde_json::to_value(note).expect("a note is JSON");
        self.record(Event::Noted { kind: kind_of::<T>().into(), note });
    }
}

/// Collects the records of all processes while they are still being written.
#[derive(Debug)]
pub struct HistoryReader {
    source: Source,
    /// How far each file has been read.
    read: BTreeMap<PathBuf, u64>,
    records: Vec<Record>,
}

#[derive(Debug)]
enum Source {
    Folder(PathBuf),
    Memory(Receiver<Record>),
}

impl HistoryReader {
    pub fn new(folder: &Path) -> Self {
        Self { source: Source::Folder(folder.into()), read: BTreeMap::new(), records: Vec::new() }
    }

    /// The history of simulated processes, which need no files.
    pub fn in_memory() -> (Self, Sender<Record>) {
        let (sender, receiver) = channel();
        let source = Source::Memory(receiver);
        (Self { source, read: BTreeMap::new(), records: Vec::new() }, sender)
    }

    /// All records so far. Only those of one process are in order.
    pub fn catch_up(&mut self) -> Result<&[Record]> {
        match &self.source {
            Source::Memory(receiver) => self.records.extend(receiver.try_iter()),
            Source::Folder(folder) => {
                for file in fs::read_dir(folder)? {
                    let path = file?.path();
                    if path.extension().is_some_and(|ending| ending == PART) {
                        let offset = self.read.entry(path.clone()).or_default();
                        read_lines(&path, offset, &mut self.records)?;
                    }
                }
            }
        }
        Ok(&self.records)
    }

    /// All records, in the order of time.
    pub fn merge(&mut self) -> Result<Vec<Record>> {
        self.catch_up()?;
        self.records.sort_by_key(|record| record.at);
        Ok(mem::take(&mut self.records))
    }

    /// Replaces the parts with one file, in the order of time.
    pub fn merge_into(mut self, file: &Path) -> Result<Vec<Record>> {
        let records = self.merge()?;
        save(&records, file)?;
        self.read.keys().try_for_each(fs::remove_file)?;
        Ok(records)
    }
}

pub fn save(history: &[Record], file: &Path) -> Result<()> {
    let created = File::create(file).map_err(|error| format!("{}: {error}", file.display()))?;
    let mut output = BufWriter::new(created);
    for record in history {
        writeln!(output, "{}", serde_json::to_string(record)?)?;
    }
    Ok(output.flush()?)
}

pub fn load(file: &Path) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    read_lines(file, &mut 0, &mut records)?;
    Ok(records)
}

/// Reads the records from `offset` on. A last line without a newline is left unread: it is still
/// being written, or its writer was killed.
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
        let mut parts = HistoryReader::new(dir.path());
        killed.record(Event::Seeded(7));
        File::options()
            .append(true)
            .open(Recorder::path(dir.path(), "a"))?
            .write_all(br#"{"at":1"#)?;
        assert_eq!(parts.catch_up()?.len(), 1);
        other.record(Event::Healed);

        let file = dir.path().join("history.jsonl");
        parts.merge_into(&file)?;
        let history = load(&file)?;
        assert_eq!((history.len(), seed(&history)), (2, Some(7)));
        Ok(())
    }
}
