//! The benchmark's harness, on its smallest workloads. A slow machine cannot fail these tests.

use std::fs;
use std::process::{Command, Output};

use curator_test::ScratchDir;
use serde_json::Value;

/// Runs one short round in a new folder. Returns the output, the rows of the JSON and the chart.
fn bench(arguments: &str) -> (Output, Vec<Value>, String) {
    let dir = ScratchDir::new().expect("a scratch folder");
    let mut bench = Command::new(env!("CARGO_BIN_EXE_bench"));
    let quick = "--rounds 1 --round-ms 100 --warm-up-ms 0 --json bench.json --chart bench.svg";
    bench.args(arguments.split(' ')).args(quick.split(' ')).current_dir(dir.path());
    let output = bench.output().expect("the harness starts");
    let read = |name| fs::read_to_string(dir.path().join(name)).expect("the harness wrote it");
    (output, serde_json::from_str(&read("bench.json")).expect("valid JSON"), read("bench.svg"))
}

#[test]
fn a_run_reports_every_figure_of_every_client() {
    let (output, rows, chart) =
        bench("lock-8 net-lock-acquire --clients ours,java,floor --tmpfs .");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let clients = Vec::from_iter(rows.iter().map(|row| &row["client"]));
    assert_eq!(clients, ["ours", "java", "floor", "ours", "java"]);
    for row in &rows {
        for figure in ["per_second", "p50_us", "p99_us", "cpu_us_per_op", "rss_mb"] {
            assert!(row[figure].as_f64().unwrap() > 0.0, "{figure} of {row}");
        }
    }
    // Over the link, our lock needs a round trip of at least 2 ms, and Java's needs two.
    for (row, least_us) in rows[3..].iter().zip([1980.0, 3960.0]) {
        assert_eq!(row["workload"], "net-lock-acquire");
        assert!(row["p50_us"].as_f64().unwrap() > least_us, "{row}");
    }
    assert!(chart.contains(">lock-8</text>"));
}

#[test]
fn the_run_goes_on_after_a_workload_fails() {
    let (output, rows, _) = bench("lock-8 lock-8-disk --clients ours --tmpfs missing --disk .");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(errors.ends_with("these workloads failed: lock-8\n"), "{errors}");
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["workload"])), ["lock-8-disk"]);
}
