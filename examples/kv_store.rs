//! A replicated key-value store, made of a leader latch and a log.
//!
//! Start it several times with the same arguments, and type `set KEY VALUE` or `get KEY`:
//!
//! ```sh
//! cargo run -p tests --example kv_store -- zk://localhost:2181/ledgers /kv
//! ```
//!
//! The latch decides who should write, and the log makes sure that only one can. Kill the leader at
//! any moment: the next has every write that was answered with `ok`.

use std::collections::HashMap;
use std::io;

use curator_recipes::leader::LeaderLatch;
use futures::TryStreamExt;
use ledger_client::LedgerClient;
use ledger_client::log::{Log, LogWriter, Position};
use tokio::sync::mpsc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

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
    log.create().await?;
    let mut replica = Replica { log, data: HashMap::new(), next: Position(0), input: input() };
    loop {
        println!("following");
        let leadership = tokio::select! {
            leadership = latch.lead() => leadership?,
            ended = replica.follow() => break ended?,
        };
        match leadership.run(replica.lead()).await {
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
    data: HashMap<String, String>,
    /// `data` is the result of all records before this position.
    next: Position,
    input: mpsc::Receiver<String>,
}

impl Replica {
    /// Applies what the leader writes, and answers from a copy that may be slightly behind.
    async fn follow(&mut self) -> Result<()> {
        let mut records = self.log.tail(self.next..);
        loop {
            tokio::select! {
                record = records.try_next() => {
                    let record = record?.ok_or("the log has ended")?;
                    self.apply(record.position(), str::from_utf8(record.payload())?);
                }
                line = self.input.recv() => match line {
                    Some(line) => self.answer(&line, None).await?,
                    None => return Ok(()),
                },
            }
        }
    }

    async fn lead(&mut self) -> Result<()> {
        // This fences the old leader, even one that is paused and still believes that it leads.
        let writer = self.log.writer().await?;
        let mut missed = self.log.read(self.next..writer.end());
        while let Some(record) = missed.try_next().await? {
            self.apply(record.position(), str::from_utf8(record.payload())?);
        }
        println!("leading");
        while let Some(line) = self.input.recv().await {
            self.answer(&line, Some(&writer)).await?;
        }
        Ok(writer.close().await?)
    }

    async fn answer(&mut self, line: &str, writer: Option<&LogWriter>) -> Result<()> {
        match (line.split_once(' '), writer) {
            (Some(("get", key)), _) => match self.data.get(key) {
                Some(value) => println!("value {value}"),
                None => println!("not set"),
            },
            (Some(("set", pair)), Some(writer)) => {
                let position = writer.append(pair.to_owned()).await?;
                self.apply(position, pair);
                println!("ok {position}");
            }
            (Some(("set", _)), None) => println!("not the leader"),
            _ => println!("usage: set KEY VALUE | get KEY"),
        }
        Ok(())
    }

    fn apply(&mut self, position: Position, pair: &str) {
        let (key, value) = pair.split_once(' ').unwrap_or((pair, ""));
        self.data.insert(key.into(), value.into());
        self.next = position.next();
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

    /// Makes the test's own binary a replica, with the arguments that it holds.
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
    async fn a_killed_leader_loses_no_acknowledged_write() {
        if let Ok(arguments) = std::env::var(AS_REPLICA) {
            let (uri, path) = arguments.split_once(' ').unwrap();
            return run(uri, path).await.unwrap();
        }
        let zk = ZooKeeper::shared().await;
        let cluster = BookKeeper::builder().bookies(3).start(zk).await;
        let (uri, path, mut probe) = (cluster.uri(), zk.unique_path(), zk.probe().await);
        let mut leader = Child::start(&uri, &path).await;
        leader.wait_for("leading").await;
        let mut written = Vec::new();
        for term in 0..2 {
            let election = format!("{path}/leader");
            let doomed = probe.children(&election).await.unwrap().remove(0);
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

            // The end of its session would do the same, after a wait.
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
