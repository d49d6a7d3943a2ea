//! The figures, as tables and as JSON.

use std::fmt;
use std::time::Duration;

use serde_json::json;

use crate::histogram::Histogram;
use crate::workload::{CPU_TARGET, JAVA, MEMORY_TARGET, OURS, Workload};

pub(crate) const HEADER: &str = "\
| Workload | Client | Per second | Slowest to fastest round | p50 µs | p99 µs | CPU µs | Servers' CPU µs | MB |
|---|---|--:|--:|--:|--:|--:|--:|--:|";

#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) time: Duration,
    pub(crate) cpu: Duration,
    pub(crate) server_cpu: Duration,
    pub(crate) rss_mb: f64,
    pub(crate) latencies: Histogram,
}

/// Medians over the rounds of one client. The latencies are those of all rounds together.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) workload: &'static Workload,
    pub(crate) client: &'static str,
    pub(crate) per_second: f64,
    pub(crate) rss_mb: f64,
    spread: (f64, f64),
    p50_us: f64,
    p99_us: f64,
    cpu_us_per_op: f64,
    server_cpu_us_per_op: f64,
}

impl Row {
    pub(crate) fn new(workload: &'static Workload, client: &'static str, rounds: &[Round]) -> Self {
        let sorted = |figure: &dyn Fn(&Round, f64) -> f64| {
            let of = |round| figure(round, round.latencies.operations() as f64);
            let mut figures: Vec<_> = rounds.iter().map(of).collect();
            figures.sort_by(f64::total_cmp);
            figures
        };
        let median =
            |sorted: &[f64]| sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        let rates = sorted(&|round, ops| ops / round.time.as_secs_f64());
        let mut latencies = Histogram::default();
        rounds.iter().for_each(|round| latencies.add(&round.latencies));
        Self {
            workload,
            client,
            per_second: median(&rates),
            rss_mb: median(&sorted(&|round, _| round.rss_mb)),
            spread: (rates[0], rates[rates.len() - 1]),
            p50_us: latencies.quantile(0.5),
            p99_us: latencies.quantile(0.99),
            cpu_us_per_op: median(&sorted(&|round, ops| round.cpu.as_secs_f64() * 1e6 / ops)),
            server_cpu_us_per_op: median(&sorted(&|round, ops| {
                round.server_cpu.as_secs_f64() * 1e6 / ops
            })),
        }
    }
}

/// Three significant digits, which is more than repeats from run to run.
pub(crate) fn rounded(figure: f64) -> f64 {
    format!("{figure:.2e}").parse().expect("a number reads back")
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rate, least, most] = [self.per_second, self.spread.0, self.spread.1].map(rounded);
        write!(f, "| `{}` | {} | {rate} | {least} to {most} |", self.workload.name, self.client)?;
        [self.p50_us, self.p99_us, self.cpu_us_per_op, self.server_cpu_us_per_op, self.rss_mb]
            .into_iter()
            .try_for_each(|figure| write!(f, " {} |", rounded(figure)))
    }
}

pub(crate) fn json(rows: &[Row]) -> String {
    let object = |row: &Row| {
        json!({
            "workload": row.workload.name,
            "client": row.client,
            "per_second": row.per_second,
            "p50_us": row.p50_us,
            "p99_us": row.p99_us,
            "cpu_us_per_op": row.cpu_us_per_op,
            "rss_mb": row.rss_mb,
        })
    };
    format!("{:#}\n", serde_json::Value::from_iter(rows.iter().map(object)))
}

/// How many times better than Java we did, and meant to do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ratio {
    pub(crate) measured: f64,
    pub(crate) target: Option<f64>,
}

impl Ratio {
    pub(crate) fn is_missed(self) -> bool {
        self.target.is_some_and(|target| self.measured < target)
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}×", rounded(self.measured))?;
        let verdict = if self.is_missed() { "**misses**" } else { "meets" };
        self.target.iter().try_for_each(|target| write!(f, ", {verdict} {target}×"))
    }
}

pub(crate) const MEASURES: [&str; 3] = ["Speed", "Less CPU per operation", "Less memory"];

/// The [`MEASURES`] of each workload that both we and Java ran.
pub(crate) fn ratios(rows: &[Row]) -> impl Iterator<Item = (&'static str, [Ratio; 3])> {
    rows.iter().filter(|row| row.client == OURS).filter_map(|ours| {
        let Workload { name, target, .. } = *ours.workload;
        let java = rows.iter().find(|row| row.workload.name == name && row.client == JAVA)?;
        let ratios = [
            (ours.per_second / java.per_second, target),
            (java.cpu_us_per_op / ours.cpu_us_per_op, target.and(Some(CPU_TARGET))),
            (java.rss_mb / ours.rss_mb, target.and(Some(MEMORY_TARGET))),
        ];
        Some((name, ratios.map(|(measured, target)| Ratio { measured, target })))
    })
}

pub(crate) fn targets(rows: &[Row]) -> String {
    let lines = ratios(rows)
        .map(|(name, [speed, cpu, memory])| format!("| `{name}` | {speed} | {cpu} | {memory} |\n"));
    let header = format!("| Against Java | {} |\n|---|---|---|---|\n", MEASURES.join(" | "));
    header + &lines.collect::<String>()
}
