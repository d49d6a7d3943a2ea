//! The Rust clients, which take the same commands as `BenchPeer.java`.

mod crates;
mod floor;
mod ledgers;
mod recipes;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::iter;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};

use crate::Result;
use crate::histogram::Histogram;
use crate::workload::{FLOOR, OURS, WORKLOADS, ZOOKEEPER_ASYNC, ZOOKEEPER_CLIENT};

pub(crate) async fn serve(client: &str, workload: &str, address: &str) -> Result {
    let job = WORKLOADS.iter().find(|known| known.name == workload).ok_or("no such workload")?.job;
    let harness = Harness { commands: BufReader::new(stdin()).lines(), answer: "ready".into() };
    match client {
        OURS if job.needs_bookies() => ledgers::serve(harness, job, address).await,
        OURS => recipes::serve(harness, job, address).await,
        ZOOKEEPER_CLIENT => crates::zookeeper_client(harness, job, address).await,
        ZOOKEEPER_ASYNC => crates::zookeeper_async(harness, address).await,
        FLOOR => floor::serve(harness, job, address).await,
        _ => Err("no such client".into()),
    }
}

/// A client's connection to the harness, over standard input and output.
///
/// Each round has three commands. `prepare` names the path or ledger to work on. `run` does the
/// measured work, and its answer is the time taken. The answer to `finish` is the latencies.
struct Harness {
    commands: Lines<BufReader<Stdin>>,
    /// The answer to the last command. It is sent only when the client is ready for the next
    /// command, so that no preparation or clean-up overlaps a measurement.
    answer: String,
}

impl Harness {
    async fn command(&mut self, name: &str) -> Result<String> {
        println!("ok\t{}", std::mem::take(&mut self.answer));
        let line = self.commands.next_line().await?.ok_or("the harness has gone")?;
        Ok(line.strip_prefix(name).ok_or_else(|| format!("{line:?} is no {name}"))?.trim().into())
    }

    /// Waits for a round, and returns its path or ledger.
    async fn subject(&mut self) -> Result<String> {
        self.command("prepare").await
    }

    /// Runs a round of many operations. `work` records each of them on the meter.
    async fn run(&mut self, work: impl AsyncFnOnce(&Meter) -> Result) -> Result {
        let ((), _, latencies) = self.time(work).await?;
        self.answer = latencies.to_string();
        Ok(())
    }

    /// Runs a round of one large task. Afterwards, `count` tells how many operations that was.
    async fn run_once<T>(
        &mut self,
        work: impl AsyncFnOnce(&Meter) -> Result<T>,
        count: impl FnOnce(&T) -> u64,
    ) -> Result<T> {
        let (output, time, mut latencies) = self.time(work).await?;
        latencies.record(time, count(&output));
        self.answer = latencies.to_string();
        Ok(output)
    }

    async fn time<T>(
        &mut self,
        work: impl AsyncFnOnce(&Meter) -> Result<T>,
    ) -> Result<(T, Duration, Histogram)> {
        let length = Duration::from_millis(self.command("run").await?.parse()?);
        let (latencies, excluded) = Default::default();
        let start = Instant::now();
        let meter = Meter { end: start + length, latencies, excluded };
        let output = work(&meter).await?;
        let time = start.elapsed() - meter.excluded.take();
        self.answer = time.as_nanos().to_string();
        self.command("finish").await?;
        Ok((output, time, meter.latencies.take()))
    }
}

/// The clock and the latencies of one round.
struct Meter {
    end: Instant,
    latencies: RefCell<Histogram>,
    /// Time spent in [`exclude`](Self::exclude).
    excluded: RefCell<Duration>,
}

impl Meter {
    /// Yields the present time, as the start of an operation, until the round ends. It yields at
    /// least once.
    fn starts(&self) -> impl Iterator<Item = Instant> {
        let mut is_first = true;
        iter::repeat_with(Instant::now)
            .take_while(move |&now| std::mem::take(&mut is_first) || now < self.end)
    }

    fn record(&self, start: Instant) {
        self.latencies.borrow_mut().record(start.elapsed(), 1);
    }

    /// Waits for something that is not part of the round's time.
    async fn exclude<T>(&self, wait: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let output = wait.await;
        *self.excluded.borrow_mut() += start.elapsed();
        output
    }

    /// Keeps `depth` operations in flight until the round ends.
    async fn pipeline<F: Future<Output = Result>>(
        &self,
        depth: usize,
        mut send: impl FnMut() -> F,
    ) -> Result {
        let timed = |start| {
            let operation = send();
            async move { operation.await.map(|()| self.record(start)) }
        };
        let mut results = stream::iter(self.starts().map(timed)).buffered(depth);
        while results.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// As [`pipeline`](Self::pipeline), for operations that are sent at the call and end in order.
    /// Only the oldest has to be polled, which saves `buffered` its allocation for each of them.
    async fn pipeline_in_order<F: Future<Output = Result>>(
        &self,
        depth: usize,
        mut send: impl FnMut() -> F,
    ) -> Result {
        let (mut starts, mut in_flight) = (self.starts().fuse(), VecDeque::with_capacity(depth));
        loop {
            for start in starts.by_ref().take(depth - in_flight.len()) {
                in_flight.push_back((start, send()));
            }
            let Some((start, oldest)) = in_flight.pop_front() else { return Ok(()) };
            oldest.await?;
            self.record(start);
        }
    }

    /// Has each contender take turns until the round ends.
    async fn contend<C>(
        &self,
        contenders: impl IntoIterator<Item = C>,
        turn: impl AsyncFn(&mut C) -> Result,
    ) -> Result {
        let turns = |mut contender| {
            let turn = &turn;
            async move {
                for start in self.starts() {
                    turn(&mut contender).await?;
                    self.record(start);
                }
                Result::Ok(())
            }
        };
        let mut ends: stream::FuturesUnordered<_> = contenders.into_iter().map(turns).collect();
        while ends.next().await.transpose()?.is_some() {}
        Ok(())
    }
}

/// The session timeout that the other clients ask for. It is the most that the server grants.
const SESSION_TIMEOUT: Duration = Duration::from_secs(40);
