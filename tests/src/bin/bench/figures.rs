//! The figures of one workload: medians over the rounds, and ratios between the clients.

use std::time::Duration;

use crate::histogram::Histogram;
use crate::workload::{CPU_TARGET, JAVA, JAVA_CANDIDATES, MEMORY_TARGET, OURS, Target, Workload};

/// What one client did in one round.
#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) time: Duration,
    pub(crate) cpu: Duration,
    pub(crate) server_cpu: Duration,
    pub(crate) rss_mb: f64,
    pub(crate) latencies: Histogram,
}

/// One figure of one client, with a value for each round, in the order of the rounds.
#[derive(Debug)]
pub(crate) struct Series(pub(crate) Vec<f64>);

impl Series {
    pub(crate) fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// The lowest and the highest value.
    pub(crate) fn spread(&self) -> (f64, f64) {
        let values = self.0.iter();
        values.fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)))
    }

    fn divided_by(&self, other: &Self, target: Option<f64>) -> Ratio {
        let paired = Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect());
        Ratio { measured: self.median() / other.median(), spread: paired.spread(), target }
    }
}

/// How many times better than another client we did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ratio {
    /// The ratio of the two clients' medians.
    pub(crate) measured: f64,
    /// The lowest and the highest ratio between the clients' rounds of the same number.
    pub(crate) spread: (f64, f64),
    pub(crate) target: Option<f64>,
}

impl Ratio {
    pub(crate) fn is_missed(self) -> bool {
        self.target.is_some_and(|target| self.measured < target)
    }
}

/// The figures of one client in one workload.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) client: &'static str,
    pub(crate) per_second: Series,
    pub(crate) cpu_us_per_op: Series,
    pub(crate) server_cpu_us_per_op: Series,
    pub(crate) rss_mb: Series,
    /// The latencies of all rounds together.
    pub(crate) latencies: Histogram,
}

impl Row {
    pub(crate) fn new(client: &'static str, rounds: &[Round]) -> Self {
        let series = |figure: fn(&Round, f64) -> f64| {
            let of = |round| figure(round, round.latencies.operations() as f64);
            Series(rounds.iter().map(of).collect())
        };
        let mut latencies = Histogram::default();
        rounds.iter().for_each(|round| latencies.add(&round.latencies));
        Self {
            client,
            per_second: series(|round, ops| ops / round.time.as_secs_f64()),
            cpu_us_per_op: series(|round, ops| round.cpu.as_secs_f64() * 1e6 / ops),
            server_cpu_us_per_op: series(|round, ops| round.server_cpu.as_secs_f64() * 1e6 / ops),
            rss_mb: series(|round, _| round.rss_mb),
            latencies,
        }
    }
}

/// Of the rows of Java with different settings, the index of the fastest.
pub(crate) fn fastest_java(rows: &[Row]) -> Option<usize> {
    let speed = |&index: &usize| rows[index].per_second.median();
    let candidates = (0..rows.len()).filter(|&index| JAVA_CANDIDATES.contains(&rows[index].client));
    candidates.max_by(|a, b| speed(a).total_cmp(&speed(b)))
}

/// The figures of all clients in one workload.
#[derive(Debug)]
pub(crate) struct Figures {
    pub(crate) workload: &'static Workload,
    pub(crate) rows: Vec<Row>,
}

impl Figures {
    /// Each client's name and row. Java's fastest settings appear as `java`, and its slower ones
    /// are left out.
    pub(crate) fn clients(&self) -> impl Iterator<Item = (&'static str, &Row)> {
        let java = fastest_java(&self.rows);
        self.rows.iter().enumerate().filter_map(move |(index, row)| match row.client {
            _ if Some(index) == java => Some((JAVA, row)),
            slower if JAVA_CANDIDATES.contains(&slower) => None,
            other => Some((other, row)),
        })
    }

    pub(crate) fn client(&self, name: &str) -> Option<&Row> {
        self.clients().find_map(|(client, row)| (client == name).then_some(row))
    }

    /// Our speed divided by that of the client `name`, if both ran.
    pub(crate) fn speed_against(&self, name: &str) -> Option<Ratio> {
        let target = match self.workload.target {
            Some(Target::Speed { rival, ratio }) if rival == name => Some(ratio),
            _ => None,
        };
        Some(self.client(OURS)?.per_second.divided_by(&self.client(name)?.per_second, target))
    }

    /// Java's CPU time and memory divided by ours, if this workload compares them.
    pub(crate) fn costs(&self) -> Option<[Ratio; 2]> {
        self.workload.tight_heap_mb?;
        let (ours, java) = (self.client(OURS)?, self.client(JAVA)?);
        Some([
            java.cpu_us_per_op.divided_by(&ours.cpu_us_per_op, Some(CPU_TARGET)),
            java.rss_mb.divided_by(&ours.rss_mb, Some(MEMORY_TARGET)),
        ])
    }
}

/// Three significant digits, which is more than stays the same from run to run.
pub(crate) fn rounded(figure: f64) -> f64 {
    format!("{figure:.2e}").parse().expect("a number reads back")
}
