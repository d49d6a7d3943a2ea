//! A replicated key-value store, made of a leader latch and a log.
//!
//! Start it several times with the same arguments, and type `set KEY VALUE`, `get KEY` or
//! `snapshot`:
//!
//! ```sh
//! cargo run -p tests --example kv_store -- zk://localhost:2181/ledgers /kv
//! ```
//!
//! The latch decides who should write, and the log makes sure that only one replica can. Kill the
//! leader at any moment: the next leader has every write that was answered with `ok`.
//!
//! Every so often the leader stores a snapshot in a second log, and truncates the first. A replica
//! that is new, or has fallen too far behind, starts from the latest snapshot.

use std::collections::HashMap;
use std::io;

use curator_recipes::guard::Guard;
use curator_recipes::leader::LeaderLatch;
use futures::TryStreamExt;
use ledger_client::log::{Bookmark, Log, LogWriter, Position, Record};
use ledger_client::{Error, LedgerClient};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The leader takes a snapshot after this many writes.
const SNAPSHOT_EVERY: u64 = 10_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [uri, path] => run(uri, path).await,
        _ => Err("usage: kv_store LEDGER_URI PATH".into()),
    }
}

/// Runs one replica until its input ends.
async fn run(uri: &str, path: &str) -> Result<()> {
    let bk = LedgerClient::connect(uri).await?;
    let latch = LeaderLatch::new(bk.zookeeper(), format!("{path}/leader"))?;
    let log = bk.log(format!("{path}/log"))?;
    let snapshots = bk.log(format!("{path}/snapshots"))?;
    log.create().await?;
    snapshots.create().await?;
    let mut replica = Replica { log, snapshots, state: State::default(), input: input() };
    replica.restore().await?;
    loop {
        println!("following");
        let leadership = tokio::select! {
            leadership = latch.lead() => leadership?,
            ended = replica.follow() => break ended?,
        };
        match leadership.run(replica.lead(&leadership)).await {
            Ok(Ok(())) => break,
            Ok(Err(error)) => println!("stepped down: {error}"),
            Err(lost) => println!("stepped down: {lost}"),
        }
    }
    bk.close().await;
    Ok(())
}

struct Replica {
    log: Log,
    /// Each of its records is a `State`.
    snapshots: Log,
    state: State,
    input: mpsc::Receiver<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    data: HashMap<String, String>,
    /// `data` is the result of all records before this. `None` before the first.
    next: Option<Bookmark>,
}

/// What only the leader has.
struct Writers {
    log: LogWriter,
    snapshots: LogWriter,
}

impl Replica {
    /// Applies what the leader writes, and answers from a copy that may be slightly behind.
    async fn follow(&mut self) -> Result<()> {
        loop {
            let mut records = match self.state.next {
                Some(bookmark) => self.log.tail_from(bookmark),
                None => self.log.tail(Position(0)..),
            };
            loop {
                tokio::select! {
                    record = records.try_next() => match record {
                        Err(Error::LogTruncated { .. }) => break self.restore().await?,
                        record => self.state.apply(&record?.ok_or("the log has ended")?)?,
                    },
                    line = self.input.recv() => match line {
                        Some(line) => self.answer(&line, None).await?,
                        None => return Ok(()),
                    },
                }
            }
        }
    }

    async fn lead(&mut self, guard: &Guard) -> Result<()> {
        // Opening a writer stops the old leader from appending, even if it is paused and still
        // believes that it leads. `only_if` covers the opposite case: if this replica is paused
        // here and loses the leadership, it does not take the log from its successor.
        let open = |log: &Log| log.writer().only_if(guard.transaction());
        let writers =
            Writers { log: open(&self.log).await?, snapshots: open(&self.snapshots).await? };
        while let Err(error) = self.catch_up().await {
            match error.downcast_ref() {
                Some(Error::LogTruncated { .. }) => self.restore().await?,
                _ => return Err(error),
            }
        }
        println!("leading");
        while let Some(line) = self.input.recv().await {
            self.answer(&line, Some(&writers)).await?;
        }
        writers.snapshots.close().await?;
        Ok(writers.log.close().await?)
    }

    /// Applies the records that earlier leaders have written.
    async fn catch_up(&mut self) -> Result<()> {
        let mut missed = match self.state.next {
            Some(bookmark) => self.log.read_from(bookmark),
            None => self.log.read(Position(0)..),
        };
        while let Some(record) = missed.try_next().await? {
            self.state.apply(&record)?;
        }
        Ok(())
    }

    /// Starts again from the latest snapshot, if there is one.
    async fn restore(&mut self) -> Result<()> {
        let latest = loop {
            let snapshots = self.snapshots.read_confirmed(..);
            match snapshots.try_fold(None, async |_, record| Ok(Some(record))).await {
                // A later snapshot has just replaced the one that was being read.
                Err(Error::LogTruncated { .. }) => {}
                latest => break latest?,
            }
        };
        if let Some(snapshot) = latest {
            self.state = serde_json::from_slice(snapshot.payload())?;
        }
        Ok(())
    }

    /// Stores the state, and only then deletes the records and the snapshots that it replaces.
    async fn snapshot(&self, writers: &Writers) -> Result<Position> {
        let covered = writers.log.roll().await?;
        let stored = writers.snapshots.append(serde_json::to_vec(&self.state)?).await?;
        // Once its ledger is closed, every replica sees the snapshot even if this leader dies.
        writers.snapshots.roll().await?;
        self.snapshots.truncate(stored).await?;
        Ok(self.log.truncate(covered).await?)
    }

    async fn answer(&mut self, line: &str, writers: Option<&Writers>) -> Result<()> {
        match (line.split_once(' ').unwrap_or((line, "")), writers) {
            (("get", key), _) => match self.state.data.get(key) {
                Some(value) => println!("value {value}"),
                None => println!("not set"),
            },
            (("set", pair), Some(writers)) => {
                let position = writers.log.append(pair.to_owned()).await?;
                self.state.set(pair, writers.log.bookmark());
                println!("ok {position}");
                if position.next().0.is_multiple_of(SNAPSHOT_EVERY) {
                    self.snapshot(writers).await?;
                }
            }
            (("snapshot", ""), Some(writers)) => {
                println!("the log starts at {}", self.snapshot(writers).await?);
            }
            (("set" | "snapshot", _), None) => println!("not the leader"),
            _ => println!("usage: set KEY VALUE | get KEY | snapshot"),
        }
        Ok(())
    }
}

impl State {
    fn apply(&mut self, record: &Record) -> Result<()> {
        self.set(str::from_utf8(record.payload())?, record.bookmark());
        Ok(())
    }

    fn set(&mut self, pair: &str, next: Bookmark) {
        let (key, value) = pair.split_once(' ').unwrap_or((pair, ""));
        self.data.insert(key.into(), value.into());
        self.next = Some(next);
    }
}

/// The lines of standard input.
fn input() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        io::stdin().lines().map_while(io::Result::ok).try_for_each(|it| sender.blocking_send(it))
    });
    lines
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{ChildStdin, Command, Stdio};

    use curator_test::{BookKeeper, Process, ZooKeeper, eventually, within};

    use super::*;

    /// If this variable is set, the test binary runs as a replica. Its value is the replica's
    /// arguments.
    const AS_REPLICA: &str = "KV_STORE_REPLICA";

    struct Child {
        process: Process,
        input: ChildStdin,
        output: mpsc::UnboundedReceiver<String>,
    }

    impl Child {
        async fn start(uri: &str, path: &str) -> Self {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--nocapture", "--quiet"]).env(AS_REPLICA, format!("{uri} {path}"));
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut process = Process::spawn(command).unwrap();
            let (input, stdout) = process.take_pipes().unwrap();
            let (sender, output) = mpsc::unbounded_channel();
            let mut lines = BufReader::new(stdout).lines().map_while(io::Result::ok);
            std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
            let mut child = Self { process, input, output };
            child.wait_for("following").await;
            child
        }

        async fn line(&mut self) -> Option<String> {
            within("the replica says something", self.output.recv()).await
        }

        async fn wait_for(&mut self, line: &str) {
            while self.line().await.unwrap() != line {}
        }

        async fn ask(&mut self, command: &str) -> String {
            writeln!(self.input, "{command}").unwrap();
            self.line().await.unwrap()
        }
    }

    #[tokio::test]
    async fn a_killed_leader_loses_no_acknowledged_write_and_a_new_replica_starts_from_a_snapshot()
    {
        if let Ok(arguments) = std::env::var(AS_REPLICA) {
            let (uri, path) = arguments.split_once(' ').unwrap();
            return run(uri, path).await.unwrap();
        }
        let zk = ZooKeeper::shared().await;
        let cluster = BookKeeper::builder().bookies(3).real_or_embedded().start(zk).await;
        let (uri, path, mut probe) = (cluster.uri(), zk.unique_path(), zk.probe().await);
        let mut leader = Child::start(&uri, &path).await;
        leader.wait_for("leading").await;
        let mut written = Vec::new();
        for term in 0..2 {
            let election = format!("{path}/leader");
            let doomed = probe.children(&election).await.unwrap().remove(0);
            // The next replica can get the writes so far only from the snapshot.
            let key = format!("early-{term}");
            let answer = leader.ask(&format!("set {key} v{key}")).await;
            let end = answer.strip_prefix("ok ").unwrap().parse::<u64>().unwrap() + 1;
            written.push(key);
            assert_eq!(leader.ask("snapshot").await, format!("the log starts at {end}"));
            let mut next = Child::start(&uri, &path).await;
            assert_eq!(next.ask("set a b").await, "not the leader");
            assert!(leader.ask(&format!("set term {term}")).await.starts_with("ok "));
            let is_copied = async || next.ask("get term").await == format!("value {term}");
            eventually("the follower has the write", is_copied).await;

            // The leader dies in the middle of these.
            let keys = (0..2000).map(|n| format!("{term}-{n}"));
            let commands: String = keys.clone().map(|key| format!("set {key} v{key}\n")).collect();
            leader.input.write_all(commands.as_bytes()).unwrap();
            for (n, key) in keys.enumerate() {
                if n == 50 {
                    leader.process.kill();
                }
                let Some(answer) = leader.line().await else { break };
                assert!(answer.starts_with("ok "), "{answer}");
                written.push(key);
            }
            assert!(written.len() >= 50 * (term + 1));

            // This deletes the dead leader's node, to save waiting for its session to expire.
            probe.delete(&format!("{election}/{doomed}")).await.unwrap();
            leader = next;
            leader.wait_for("leading").await;
            for key in &written {
                assert_eq!(leader.ask(&format!("get {key}")).await, format!("value v{key}"));
            }
        }
        let Child { mut process, input, .. } = leader;
        drop(input);
        assert!(within("the replica ends with its input", process.wait()).await.success());
    }
}
