//! Runs the clients of one workload in turn, and watches them from outside.

use std::env;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use nix::unistd::Pid;
use tests::JavaPeer;

use crate::Result;
use crate::histogram::Histogram;
use crate::report::{Round, Row};
use crate::stage::{FULL_SPEED, Stage};
use crate::workload::{JAVA, JAVA_NETTY, JAVA_STICKY, Job, OURS, Workload};

/// Workloads that only show how our own cost grows get no more rounds than this.
const ROUNDS_ALONE: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub(crate) rounds: u8,
    pub(crate) round: Duration,
    pub(crate) warm_up: Duration,
}

pub(crate) async fn workload(
    stage: &mut Stage,
    workload: &'static Workload,
    clients: &[&'static str],
    pace: Pace,
) -> Result<Vec<Row>> {
    let job = workload.job;
    let address = stage.set_up(job).await?;
    let mut running = Vec::new();
    for &name in clients {
        let (mut client, warm_up) = if name.starts_with(JAVA) {
            (Client::java(name, job, &address, &["-Xms1g", "-Xmx1g"]).await, pace.warm_up)
        } else {
            let warms_servers = running.is_empty() && workload.clients != [OURS];
            let warm_up = match job {
                _ if !warms_servers => Duration::ZERO,
                // Three fresh bookies have much to compile.
                Job::Append { .. } => pace.warm_up * 2,
                Job::Lock { contenders: 2.., .. } => pace.warm_up / 4,
                _ => pace.warm_up / 2,
            };
            (Client::rust(name, workload, &address).await?, warm_up)
        };
        client.work_for(warm_up, stage, pace).await?;
        running.push((client, Vec::new()));
    }
    let rounds =
        if workload.clients == [OURS] { pace.rounds.min(ROUNDS_ALONE) } else { pace.rounds };
    for round in 0..usize::from(rounds) {
        for turn in 0..running.len() {
            let (client, rounds) = &mut running[(round + turn) % clients.len()];
            rounds.push(client.round(stage, pace).await?);
        }
    }
    let row = |(client, rounds): (Client, Vec<_>)| Row::new(workload, client.name, &rounds);
    let mut rows: Vec<_> = running.into_iter().map(row).collect();

    let best_java = keep_faster_java(&mut rows);
    if let Some((row, name)) = rows.iter_mut().find(|row| row.client == JAVA).zip(best_java) {
        let heap = format!("-Xmx{}m", job.tight_heap());
        let flags = ["-XX:-UseParallelGC", "-XX:+UseSerialGC", "-Xms8m", &heap];
        let mut tight = Client::java(name, job, &address, &flags).await;
        row.rss_mb = tight.work_for(pace.warm_up / 4, stage, pace).await?.rss_mb;
    }
    stage.tear_down().await?;
    Ok(rows)
}

/// Where Java ran with two settings that could be its best, the faster one stands as `java` and
/// the other goes. Returns the name under which that one ran.
fn keep_faster_java(rows: &mut Vec<Row>) -> Option<&'static str> {
    let is_candidate = |row: &Row| [JAVA, JAVA_NETTY, JAVA_STICKY].contains(&row.client);
    let candidates = rows.iter().filter(|row| is_candidate(row));
    let best = candidates.max_by(|a, b| a.per_second.total_cmp(&b.per_second))?.client;
    for slower in rows.extract_if(.., |row| is_candidate(row) && row.client != best) {
        let Row { workload, client, per_second, .. } = slower;
        eprintln!("{}: {best} stands for Java; {client} did {per_second:.0}/s", workload.name);
    }
    rows.iter_mut().filter(|row| row.client == best).for_each(|row| row.client = JAVA);
    Some(best)
}

struct Client {
    name: &'static str,
    job: Job,
    peer: JavaPeer,
}

impl Client {
    async fn java(name: &'static str, job: Job, address: &str, memory: &[&str]) -> Self {
        let task = match job {
            Job::Lock { contenders, work } => format!("lock {contenders} {work}"),
            Job::Read => "read".into(),
            Job::CacheLoad { .. } => "cache".into(),
            Job::Append { .. } => "append".into(),
            Job::CatchUp { .. } => "catch-up".into(),
            Job::Recover => "recover".into(),
            _ => unreachable!("Java is given no {job:?}"),
        };
        let arguments: Vec<_> = [name, address].into_iter().chain(task.split(' ')).collect();
        let flags = [&FULL_SPEED, memory].concat();
        Self { name, job, peer: JavaPeer::start_with_flags("BenchPeer", &arguments, &flags).await }
    }

    async fn rust(name: &'static str, workload: &Workload, address: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", name, workload.name, address]);
        Ok(Self { name, job: workload.job, peer: JavaPeer::start_program(name, command).await })
    }

    /// Runs rounds, one at least, until `time` has passed. Returns the last.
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
        let pid = self.peer.process().id();
        let subject = stage.subject(self.job).await?;
        self.peer.call(&["prepare", &subject]).await;
        stage.before_run(&subject).await?;

        // This resets the peak of the resident memory.
        fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
        let servers = stage.pids();
        let before = (cpu_time(&[pid])?, cpu_time(&servers)?);
        let nanos = self.peer.call(&["run", &pace.round.as_millis().to_string()]).await;
        let (cpu, server_cpu) = (cpu_time(&[pid])? - before.0, cpu_time(&servers)? - before.1);
        let rss_mb = peak_rss_mb(pid)?;

        let latencies: Histogram = self.peer.call(&["finish"]).await.parse()?;
        let checked = stage.check(self.job, &subject, latencies.operations()).await;
        checked.map_err(|error| format!("after a round of {}: {error}", self.name))?;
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
