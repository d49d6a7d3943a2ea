//! The benchmark's harness, on its smallest workload. Nothing here depends on speed.

use std::fs;
use std::process::Command;

use curator_test::ScratchDir;
use serde_json::Value;

#[test]
fn a_run_reports_every_figure_of_every_client() {
    let dir = ScratchDir::new().unwrap();
    let (json, chart) = (dir.path().join("bench.json"), dir.path().join("bench.svg"));
    let mut bench = Command::new(env!("CARGO_BIN_EXE_bench"));
    bench.args(["lock-8", "--clients", "ours,java,floor", "--rounds", "1"]);
    bench.args(["--round-ms", "100", "--warm-up-ms", "0", "--tmpfs"]).arg(dir.path());
    let output = bench.arg("--json").arg(&json).arg("--chart").arg(&chart).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let rows: Vec<Value> = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["client"])), ["ours", "java", "floor"]);
    for row in rows {
        assert_eq!(row["workload"], "lock-8");
        for figure in ["per_second", "p50_us", "p99_us", "cpu_us_per_op", "rss_mb"] {
            assert!(row[figure].as_f64().unwrap() > 0.0, "{figure} of {row}");
        }
    }
    assert!(fs::read_to_string(chart).unwrap().contains(">lock-8</text>"));
}
