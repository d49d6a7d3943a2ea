//! The command of the fault run.

use std::fs;
use std::process::Command;
use std::time::Duration;

use curator_test::{Output, Process, ScratchDir};

async fn chaos(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chaos"));
    command.args(arguments);
    Process::run(command, Duration::from_secs(900)).await.unwrap()
}

#[tokio::test]
async fn forty_seconds_of_faults_break_no_rule_and_a_doctored_history_does() {
    let folder = env!("CARGO_TARGET_TMPDIR");
    let run = chaos(&["--seed", "1", "--minutes", "0.67", "--folder", folder]).await;
    assert!(run.status.success(), "{}", run.text);
    assert!(
        run.text.contains("server KillLeader") && run.text.contains("Mutex, java"),
        "{}",
        run.text
    );

    let (_, file) = run.text.trim_end().rsplit_once("0 violations, seed 1, history ").unwrap();
    let history = fs::read_to_string(file).unwrap().replace(r#""Counted":"#, r#""Counted":99"#);
    let dir = ScratchDir::new().unwrap();
    let doctored = dir.path().join("history.jsonl").display().to_string();
    fs::write(&doctored, history).unwrap();
    let check = chaos(&["--check", &doctored]).await;
    assert_eq!(check.status.code(), Some(1), "{}", check.text);
    assert!(check.text.contains("VIOLATED: Counter"), "{}", check.text);
    assert!(check.text.contains(&format!("seed 1, history {doctored}")), "{}", check.text);
}

#[tokio::test]
async fn a_length_that_makes_no_sense_is_refused() {
    for minutes in
        ["--minutes=0", "--minutes=-1", "--minutes=NaN", "--minutes=1e99", "--minutes=5m"]
    {
        let run = chaos(&[minutes]).await;
        assert!(!run.status.success() && run.text.contains("from 0.1 to 1440"), "{}", run.text);
    }
}
