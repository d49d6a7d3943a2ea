//! The command of the simulation.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use curator_test::{Output, Process, ScratchDir};

/// The seeds that have failed and been fixed, each with the workload at fault and a length in seconds.
/// Unoptimised builds are too slow to run them in full.
const FAILED_ONCE: &[(&[u64], &str, u64)] = &[
    // A log withdrew the appends whose futures were dropped.
    (&[15, 16, 25, 50, 66, 67, 71, 74], "Flood", 12),
    // One consumer won every item.
    (&[38, 2202], "Delay", 20),
    // The model evicted a session before it had opened it.
    (&[169], "Semaphore", 30),
    (&[1039], "RwLock", 30),
    // A force overtook an add, and a restart lost that copy.
    (&[1152], "Ledgers", 20),
    // A lease was held against the deadline of a leader that had been deposed.
    (&[20012], "Contend(Mutex)", 344),
    // The checker took a slot whose create had landed late for a leak.
    (&[2012], "Delay", 30),
    // An overloaded bookie refused entries and stored a later one, which hid the gap.
    (&[6070, 6090], "Flood", 12),
];

async fn sim(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim"));
    command.args(arguments);
    Process::run(command, Duration::from_secs(900)).await.unwrap()
}

async fn pass(arguments: &[&str]) {
    let run = sim(arguments).await;
    assert!(run.status.success() && run.text.contains(" 0 failed"), "{}", run.text);
}

#[tokio::test]
async fn a_few_seeds_break_no_rule() {
    pass(&["--seed", "7", "--hours", "0.03", "--seconds", "30"]).await;
}

#[tokio::test]
async fn the_seeds_that_once_failed_break_no_rule() {
    for (seeds, workloads, seconds) in FAILED_ONCE {
        for seed in *seeds {
            let (seed, seconds) = (seed.to_string(), seconds.to_string());
            pass(&["--seed", &seed, "--workload", workloads, "--seconds", &seconds]).await;
        }
    }
}

#[tokio::test]
async fn a_seed_gives_the_same_history_in_another_process() {
    let dir = ScratchDir::new().unwrap();
    let history = async |name: &str, seed: &str| {
        let file = dir.path().join(name).display().to_string();
        // The empty name picks every workload.
        pass(&["--seed", seed, "--workload", "", "--seconds", "10", "--history", &file]).await;
        fs::read_to_string(file).unwrap()
    };
    let (first, second) = tokio::join!(history("first", "1"), history("second", "1"));
    assert!(first.contains("server ") && first.contains("LogAppend"));
    let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
    assert_eq!((difference, first.len()), (None, second.len()));
}

/// Searches the libraries for code that would make a simulation differ between runs. The test above
/// notices such code only if its seed happens to reach it.
#[test]
fn no_library_leaves_a_choice_to_tokio_or_goes_round_the_host() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let crates = ["curator-client", "curator-framework", "curator-recipes", "ledger-client"];
    let mut open = Vec::from(crates.map(|name| root.join(name).join("src")));
    while let Some(path) = open.pop() {
        if path.is_dir() {
            open.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        // `zookeeper-async` opens sockets of its own, so that driver cannot be simulated.
        if path.ends_with("host.rs") || path.parent().unwrap().ends_with("zookeeper_async") {
            continue;
        }
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        let shipped = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = shipped.lines().map(str::trim).filter(|line| !line.starts_with("//"));
        let code: String = lines.collect();
        let code = code.replace("cfg_select!", "").replace("select! {biased;", "");
        for banned in ["select! {", "SystemTime::now", "Uuid::new_v4", "TcpStream::connect"] {
            assert!(
                !code.contains(banned),
                "{} has `{banned}`; see docs/testing.md",
                path.display()
            );
        }
    }
}

#[tokio::test]
async fn arguments_that_make_no_sense_are_refused() {
    for (argument, advice) in [
        ("--hours=0", "from 0.001 to"),
        ("--hours=NaN", "from 0.001 to"),
        ("--hours=2h", "from 0.001 to"),
        ("--seconds=0", "not in 1..=86400"),
        ("--workload=nothing", "the workloads are"),
        ("--history=no/such/folder/file", "no/such/folder/file: No such file"),
    ] {
        let run = sim(&[argument]).await;
        assert!(run.status.code() == Some(2) && run.text.contains(advice), "{}", run.text);
    }
}
