//! The command of the simulation.

use std::fs;
use std::process::Command;
use std::time::Duration;

use curator_test::{Output, Process, ScratchDir};

/// Between them these use every workload and every topology.
const SEEDS: &[u64] = &[1, 2, 3];

/// Every seed that has ever failed.
const FAILED_ONCE: &[u64] = &[];

async fn sim(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim"));
    command.args(arguments);
    Process::run(command, Duration::from_secs(900)).await.unwrap()
}

async fn pass(seeds: &[u64]) {
    for seed in seeds {
        let run = sim(&["--seed", &seed.to_string()]).await;
        assert!(run.status.success() && run.text.contains("0 failed"), "{}", run.text);
    }
}

#[tokio::test]
async fn a_few_seeds_break_no_rule() {
    pass(SEEDS).await;
}

#[tokio::test]
async fn the_seeds_that_once_failed_break_no_rule() {
    pass(FAILED_ONCE).await;
}

#[tokio::test]
async fn a_seed_gives_the_same_history_in_another_process() {
    let dir = ScratchDir::new().unwrap();
    let history = async |name: &str, seed: &str| {
        let file = dir.path().join(name).display().to_string();
        // The empty name picks every workload.
        let run = sim(&["--seed", seed, "--workload", "", "--history", &file]).await;
        assert!(run.status.success(), "{}", run.text);
        fs::read_to_string(file).unwrap()
    };
    let (first, second) = tokio::join!(history("first", "1"), history("second", "1"));
    assert!(first.contains("server ") && first.contains("LogAppend"));
    let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
    assert_eq!((difference, first.len()), (None, second.len()));
}

#[tokio::test]
async fn arguments_that_make_no_sense_are_refused() {
    for (argument, advice) in [
        ("--hours=0", "from 0.001 to"),
        ("--hours=NaN", "from 0.001 to"),
        ("--hours=2h", "from 0.001 to"),
        ("--workload=nothing", "the workloads are"),
        ("--history=no/such/folder/file", "no/such/folder/file: No such file"),
    ] {
        let run = sim(&[argument]).await;
        assert!(run.status.code() == Some(2) && run.text.contains(advice), "{}", run.text);
    }
}
