//! The figures as JSON, and as the Markdown tables of `docs/performance.md`.

use std::time::Duration;

use serde_json::{Value, json};

use crate::figures::{Figures, Ratio, Row, rounded};
use crate::workload::{CPU_TARGET, MEMORY_TARGET, OURS, Target};

/// Heads the [`details`] of all workloads.
pub(crate) const DETAILS_HEADER: &str = "\
| Workload | Client | Per second | Spread | p50 µs | p99 µs | CPU µs | Servers' CPU µs | MB | Workload's seconds |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|";

/// A line for each client that ran, Java's slower settings included. `time` is how long the whole
/// workload took.
pub(crate) fn details(figures: &Figures, time: Duration) -> String {
    let line = |row: &Row| {
        let costs = [&row.cpu_us_per_op, &row.server_cpu_us_per_op, &row.rss_mb];
        let latencies = [0.5, 0.99].map(|share| row.latencies.quantile(share));
        let numbers = latencies.into_iter().chain(costs.map(|series| series.median()));
        let numbers: String = numbers.map(|number| format!(" {} |", rounded(number))).collect();
        format!(
            "| `{}` | {} | {} | {} |{numbers} {} |\n",
            figures.workload.name,
            row.client,
            rounded(row.per_second.median()),
            range(row.per_second.spread()),
            time.as_secs(),
        )
    };
    figures.rows.iter().map(line).collect()
}

/// The tables of speeds, of costs, and of the workloads that only we run. A table with no lines is
/// left out.
pub(crate) fn summary(all: &[Figures]) -> String {
    let speed_header = "\
        | Workload | Ours per second | Against | Our speed (spread) | Target |\n\
        |---|--:|---|--:|--:|";
    let cost_header = format!(
        "| Workload | Less CPU (target {CPU_TARGET}×) | Less memory (target {MEMORY_TARGET}×) |\n\
         |---|--:|--:|"
    );
    let alone_header = "| Workload | Per second | Median ms | MB |\n|---|--:|--:|--:|";
    let tables: [(&str, String); 3] = [
        (speed_header, all.iter().flat_map(speed_lines).collect()),
        (&cost_header, all.iter().filter_map(cost_line).collect()),
        (alone_header, all.iter().filter_map(alone_line).collect()),
    ];
    let filled = tables.iter().filter(|(_, lines)| !lines.is_empty());
    filled.map(|(header, lines)| format!("\n{header}\n{lines}")).collect()
}

fn speed_lines(figures: &Figures) -> impl Iterator<Item = String> {
    figures.clients().filter(|&(client, _)| client != OURS).filter_map(|(rival, _)| {
        let (name, speed) = (figures.workload.name, figures.speed_against(rival)?);
        let ours = rounded(figures.client(OURS)?.per_second.median());
        let target = speed.target.map(|target| format!("{target}× ")).unwrap_or_default();
        Some(format!("| `{name}` | {ours} | {rival} | {} | {target}|\n", ratio(speed)))
    })
}

fn cost_line(figures: &Figures) -> Option<String> {
    let [cpu, memory] = figures.costs()?.map(ratio);
    Some(format!("| `{}` | {cpu} | {memory} |\n", figures.workload.name))
}

fn alone_line(figures: &Figures) -> Option<String> {
    let ours = figures.client(OURS).filter(|_| figures.workload.clients == [OURS])?;
    let median_ms = ours.latencies.quantile(0.5) / 1e3;
    let mut median = rounded(median_ms).to_string();
    if let Some(Target::MedianMs(target)) = figures.workload.target {
        median = marked(format!("{median} (target {target})"), median_ms > target);
    }
    let [per_second, mb] = [&ours.per_second, &ours.rss_mb].map(|series| rounded(series.median()));
    Some(format!("| `{}` | {per_second} | {median} | {mb} |\n", figures.workload.name))
}

fn ratio(ratio: Ratio) -> String {
    marked(format!("{}× ({})", rounded(ratio.measured), range(ratio.spread)), ratio.is_missed())
}

fn marked(figure: String, is_missed: bool) -> String {
    if is_missed { format!("**{figure}, missed**") } else { figure }
}

fn range((lowest, highest): (f64, f64)) -> String {
    format!("{}–{}", rounded(lowest), rounded(highest))
}

pub(crate) fn json(all: &[Figures]) -> String {
    let objects = all.iter().flat_map(|figures| {
        figures.clients().map(|(client, row)| {
            json!({
                "workload": figures.workload.name,
                "client": client,
                "per_second": row.per_second.median(),
                "p50_us": row.latencies.quantile(0.5),
                "p99_us": row.latencies.quantile(0.99),
                "cpu_us_per_op": row.cpu_us_per_op.median(),
                "rss_mb": row.rss_mb.median(),
                "rounds_per_second": row.per_second.0,
            })
        })
    });
    format!("{:#}\n", Value::from_iter(objects))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figures::Round;
    use crate::histogram::Histogram;
    use crate::workload::WORKLOADS;

    /// Each client has rounds of a second, with these numbers of operations that took 10 ms each.
    fn summary_of(workload: &str, clients: &[(&'static str, [u64; 3])]) -> String {
        let round = |operations| {
            let mut latencies = Histogram::default();
            latencies.record(Duration::from_millis(10), operations);
            let second = Duration::from_secs(1);
            Round { time: second, cpu: second, server_cpu: second, rss_mb: 8.0, latencies }
        };
        let rows = clients.iter().map(|(name, counts)| Row::new(name, &counts.map(round)));
        let workload = WORKLOADS.iter().find(|known| known.name == workload).unwrap();
        summary(&[Figures { workload, rows: rows.collect() }])
    }

    #[test]
    fn ratios_pair_rounds_use_the_fastest_java_and_mark_misses() {
        let clients = [
            ("ours", [400, 800, 600]),
            ("java", [100, 100, 100]),
            ("java-netty", [400, 200, 200]),
            ("floor", [1000, 1000, 1000]),
        ];
        let summary = summary_of("lock-8", &clients);
        assert_eq!(
            Vec::from_iter(summary.lines().filter(|line| line.contains("lock-8"))),
            [
                "| `lock-8` | 600 | java | 3× (1–4) | |",
                "| `lock-8` | 600 | floor | **0.6× (0.4–0.8), missed** | 0.9× |",
                "| `lock-8` | 3× (1–4) | **1× (1–1), missed** |",
            ]
        );
    }

    #[test]
    fn a_slow_median_misses_its_target() {
        let summary = summary_of("tail-idle", &[("ours", [20, 20, 20])]);
        assert!(summary.ends_with("| 20 | **10 (target 5), missed** | 8 |\n"), "{summary}");
    }
}
