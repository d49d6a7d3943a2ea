//! Runs the clients of one workload in turn, and measures their processes from outside.

use std::env;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use curator_test::java;
use nix::time::ClockId;
use nix::unistd::Pid;
use tests::JavaPeer;
use tokio::time::timeout;

use crate::Result;
use crate::figures::{Figures, Round, Row, fastest_java};
use crate::histogram::Histogram;
use crate::stage::{FULL_SPEED, Stage};
use crate::workload::{JAVA, Job, OURS, Workload};

/// For how long set-up and clean-up may work, the start of three bookies included.
const SET_UP_LIMIT: Duration = Duration::from_secs(180);

/// How long and how often the clients work.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub(crate) rounds: u8,
    pub(crate) round: Duration,
    pub(crate) warm_up: Duration,
    /// By how much a round may overrun its length before it counts as hung.
    pub(crate) patience: Duration,
}

pub(crate) async fn workload(
    stage: &mut Stage,
    workload: &'static Workload,
    names: &[&'static str],
    pace: Pace,
) -> Result<Figures> {
    let address = limited("the set-up", SET_UP_LIMIT, stage.set_up(workload)).await?;

    // A JVM compiles code once it has run often enough, which would take minutes over a slow link.
    stage.set_links_delayed(false);
    let mut clients = Vec::new();
    for &name in names {
        let (mut client, warm_up) = if name.starts_with(JAVA) {
            let client = Client::java(name, workload.job, &address, &["-Xms1g", "-Xmx1g"]).await;
            (client, pace.warm_up)
        } else {
            // Rust needs no warm-up, but the servers are JVMs, so the first client warms them up.
            let warm_up = match workload.job {
                _ if !clients.is_empty() || workload.clients == [OURS] => Duration::ZERO,
                // This is the first work of three new bookies, which have much to compile.
                Job::Append { .. } => pace.warm_up * 2,
                _ => pace.warm_up / 2,
            };
            (Client::rust(name, workload, &address).await?, warm_up)
        };
        client.work_for(warm_up, stage, pace).await?;
        clients.push((client, Vec::new()));
    }
    stage.set_links_delayed(true);

    for round in 0..usize::from(pace.rounds.min(workload.most_rounds)) {
        // Each round starts with another client, so that none always follows the same one.
        for turn in 0..names.len() {
            let (client, rounds) = &mut clients[(round + turn) % names.len()];
            rounds.push(client.round(stage, pace).await?);
        }
    }
    let row = |(client, rounds): (Client, Vec<_>)| Row::new(client.name, &rounds);
    let mut rows: Vec<_> = clients.into_iter().map(row).collect();

    // A JVM fills whatever heap it has, so its least memory is measured in a second, small JVM.
    if let Some((java, heap_mb)) = fastest_java(&rows).zip(workload.tight_heap_mb) {
        let heap = format!("-Xmx{heap_mb}m");
        let flags = ["-XX:-UseParallelGC", "-XX:+UseSerialGC", "-Xms8m", &heap];
        let mut tight = Client::java(rows[java].client, workload.job, &address, &flags).await;
        rows[java].rss_mb.0.fill(tight.work_for(pace.warm_up / 4, stage, pace).await?.rss_mb);
    }
    limited("the clean-up", SET_UP_LIMIT, stage.tear_down()).await?;
    Ok(Figures { workload, rows })
}

/// Fails if `step` fails or outlasts `limit`. The error starts with `name`.
async fn limited<T>(
    name: &str,
    limit: Duration,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = timeout(limit, step).await.map_err(|_| format!("{name} took over {limit:?}"))?;
    Ok(outcome.map_err(|error| format!("{name}: {error}"))?)
}

/// The process of one client. It is killed when this is dropped.
struct Client {
    name: &'static str,
    job: Job,
    peer: JavaPeer,
}

impl Client {
    async fn java(name: &'static str, job: Job, address: &str, memory: &[&str]) -> Self {
        let task = match job {
            Job::Lock { contenders, work } => &format!("lock {contenders} {work}"),
            Job::LockAcquire => "lock-acquire",
            Job::LockFresh => "lock-fresh",
            Job::Semaphore => "semaphore",
            Job::Counter => "counter",
            Job::Queue { .. } => "queue",
            Job::DeleteTree => "delete-tree",
            Job::Read | Job::CatchUp { .. } | Job::LogRead => "read",
            Job::CacheLoad { .. } => "cache",
            Job::Append { .. } | Job::LogAppend => "append",
            Job::Recover => "recover",
            Job::LedgerCycle => "cycle",
            Job::CacheResync { .. } | Job::Tail { .. } | Job::Failover { .. } => {
                unreachable!("no workload gives Java the job {job:?}")
            }
        };
        let arguments: Vec<_> = [name, address].into_iter().chain(task.split(' ')).collect();
        let flags = [&FULL_SPEED, memory].concat();
        let peer = if let Job::LogAppend | Job::LogRead = job {
            let version = java::bookkeeper_version();
            let library = format!("org.apache.distributedlog:distributedlog-core:{version}");
            JavaPeer::start_in_with_flags("dlog", &[&library], "BenchLogs", &arguments, &flags)
                .await
        } else {
            let class = if job.needs_bookies() { "BenchLedgers" } else { "BenchCurator" };
            JavaPeer::start_with_flags(class, &arguments, &flags).await
        };
        Self { name, job, peer }
    }

    async fn rust(name: &'static str, workload: &Workload, address: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", name, workload.name, address]);
        Ok(Self { name, job: workload.job, peer: JavaPeer::start_program(name, command).await })
    }

    /// Runs at least one round, and more until `time` has passed. Returns the last round.
    async fn work_for(&mut self, time: Duration, stage: &mut Stage, pace: Pace) -> Result<Round> {
        let start = Instant::now();
        loop {
            let round = self.round(stage, pace).await?;
            if start.elapsed() >= time {
                return Ok(round);
            }
        }
    }

    async fn round(&mut self, stage: &mut Stage, pace: Pace) -> Result<Round> {
        let name = format!("a round of {}", self.name);
        limited(&name, pace.round + pace.patience, self.checked_round(stage, pace.round)).await
    }

    async fn checked_round(&mut self, stage: &mut Stage, length: Duration) -> Result<Round> {
        let pid = self.peer.process().id();
        let subject = stage.subject(self.job).await?;
        self.peer.call(&["prepare", &subject]).await;
        stage.before_run(&subject).await?;

        // This resets the kernel's record of the process's peak resident memory.
        fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
        let servers = stage.pids();
        let before = (cpu_time(&[pid])?, cpu_time(&servers)?);
        let nanos = self.peer.call(&["run", &length.as_millis().to_string()]).await;
        let (cpu, server_cpu) = (cpu_time(&[pid])? - before.0, cpu_time(&servers)? - before.1);
        let rss_mb = peak_rss_mb(pid)?;

        let latencies: Histogram = self.peer.call(&["finish"]).await.parse()?;
        stage.check(self.job, self.name, &subject, latencies.operations()).await?;
        Ok(Round { time: Duration::from_nanos(nanos.parse()?), cpu, server_cpu, rss_mb, latencies })
    }
}

/// The time that all threads of these processes have run, in the kernel too.
fn cpu_time(pids: &[u32]) -> Result<Duration> {
    let of = |&pid: &u32| ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed()))?.now();
    pids.iter().map(|pid| Ok(Duration::from(of(pid)?))).sum()
}

fn peak_rss_mb(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(kib.ok_or("the kernel reports no peak memory")?.trim().parse::<f64>()? * 1024.0 / 1e6)
}
