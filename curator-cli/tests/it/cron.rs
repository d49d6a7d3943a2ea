//! `cron` and `last-run`.

use std::fs;
use std::time::UNIX_EPOCH;

use curator_test::{ScratchDir, eventually, eventually_some};
use rustix::process::Signal;
use serde_json::Value;

use crate::locks::{is_alive, start};
use crate::support::{BINARY, Ctl};

const OFTEN: &[&str] = &["cron", "--every", "200ms", "--kill-after", "0.1s"];

/// Prints its slot and attempt, and runs until it has read a line.
const HOLD: &str = r#"echo "$CURATOR_SLOT $CURATOR_ATTEMPT"; read -r _"#;

/// The slot that starts `line`, in milliseconds since 1970.
fn millis(line: &str) -> u128 {
    let slot = line.split_once(' ').map_or(line, |(slot, _)| slot);
    let time = humantime::parse_rfc3339(slot).expect("a slot is a time");
    time.duration_since(UNIX_EPOCH).expect("it is after 1970").as_millis()
}

async fn last_run(ctl: &Ctl) -> Value {
    ctl.run(&["last-run", "/l", "--json"]).await.ok().json().remove(0)
}

async fn until_hosts_are(ctl: &Ctl, count: usize) {
    let queued = async || ctl.run(&["who", "/l/lock"]).await.text().lines().count() == count;
    eventually("the hosts are in the queue", queued).await;
}

#[tokio::test]
async fn a_fleet_runs_each_slot_once_and_leaves_no_process_to_the_next_run() {
    let folder = ScratchDir::new().unwrap();
    let ctl = Ctl::zookeeper().await.env("DIR", folder.path());
    // Each run leaves a daemon that ignores SIGTERM, and keeps the `flock` for as long as it lives.
    let script = r#"exec 9> "$DIR/held"; flock --nonblock 9 || echo overlap >> "$DIR/runs"
        trap "" TERM; setsid sleep 300 &
        echo "$CURATOR_SLOT $CURATOR_FENCING_TOKEN $HOST" >> "$DIR/runs""#;
    let command = [OFTEN, &["--missed", "all"]].concat();
    let hosts = ["a", "b", "c"].map(|host| start(&ctl.env("HOST", host), &command, script));
    let runs = eventually_some("each host has run twice", async || {
        let runs = fs::read_to_string(folder.path().join("runs")).ok()?;
        [" a\n", " b\n", " c\n"].iter().all(|host| runs.matches(host).count() >= 2).then_some(runs)
    })
    .await;
    hosts.iter().for_each(|host| host.signal(Signal::TERM));
    for host in hosts {
        assert_eq!(host.wait().await.fails(143, "").stderr, "");
    }
    assert!(!runs.contains("overlap"), "{runs}");
    let token = |line: &str| line.split(' ').nth(1).unwrap().parse::<i64>().unwrap();
    for (earlier, later) in runs.lines().zip(runs.lines().skip(1)) {
        assert!(millis(later) == millis(earlier) + 200 && token(later) > token(earlier), "{runs}");
    }
    assert_eq!(ctl.run(&["who", "/l/lock"]).await.text(), "");
}

#[tokio::test]
async fn a_failure_is_recorded_and_the_next_cron_time_runs_all_the_same() {
    let ctl = Ctl::zookeeper().await;
    ctl.run(&["last-run", "/l"]).await.fails(3, "no run is on record");
    let command = ["cron", "--at", "* * * * * *", "--zone", "Asia/Kolkata", "--repeat-interrupted"];
    let script = format!("trap 'exit 3' TERM; {HOLD}; exit 3");
    let mut host = start(&ctl, &command, &script);
    let first = host.line().await;
    assert_eq!(millis(&first) % 1000, 0);
    assert_eq!(last_run(&ctl).await["outcome"], "running");

    // This host is next in the lock's queue, and then holds the lock while it waits for a time
    // slot.
    let rare = start(&ctl, &["cron", "--at", "0 0 29 2 *"], "true");
    until_hosts_are(&ctl, 2).await;
    host.write("\n");
    host.says("failed: exit code 3").await;
    eventually("it is on record", async || last_run(&ctl).await["outcome"] == "failed").await;
    let last = last_run(&ctl).await;
    assert_eq!(format!("{} {}", last["slot"].as_str().unwrap(), last["attempt"]), first);
    assert!(last["error"] == "exit code 3" && last["seconds"].is_number(), "{last}");

    rare.signal(Signal::TERM);
    let second = host.line().await;
    assert!(millis(&second) > millis(&first) && second.ends_with(" 1"), "{second}");
}

#[tokio::test]
async fn a_run_that_a_signal_cuts_short_is_repeated_only_on_request() {
    for repeats in [false, true] {
        let ctl = Ctl::zookeeper().await;
        let mut host = start(&ctl, OFTEN, HOLD);
        let first = host.line().await;
        host.signal(Signal::TERM);
        host.wait().await.fails(143, "");
        assert_eq!(last_run(&ctl).await["outcome"], "interrupted");

        let option = if repeats { "--repeat-interrupted" } else { "--missed=none" };
        let next = start(&ctl, &[OFTEN, &[option]].concat(), HOLD).line().await;
        match repeats {
            true => assert_eq!(next, first.replace(" 1", " 2")),
            false => assert!(millis(&next) > millis(&first) && next.ends_with(" 1"), "{next}"),
        }
    }
}

#[tokio::test]
async fn a_run_that_succeeds_after_sigterm_is_on_record_and_is_the_last() {
    let ctl = Ctl::zookeeper().await;
    let mut host = start(&ctl, OFTEN, &format!("trap 'exit 0' TERM; {HOLD}"));
    host.line().await;
    host.signal(Signal::TERM);
    assert_eq!(host.wait().await.fails(143, "").text(), "");
    assert_eq!(last_run(&ctl).await["outcome"], "succeeded");
}

#[tokio::test]
async fn a_lost_lock_ends_the_job_and_not_the_schedule() {
    let ctl = Ctl::zookeeper().await;
    let script = r#"trap "" TERM; setsid sleep 300 & echo "$! $CURATOR_ATTEMPT"; wait"#;
    let mut host = start(&ctl, &[OFTEN, &["--repeat-interrupted"]].concat(), script);
    let daemon = host.line().await.strip_suffix(" 1").unwrap().to_owned();
    assert!(is_alive(&daemon));
    ctl.ok(&["rm", ctl.ok(&["who", "/l/lock"]).await.split('\t').nth(2).unwrap()]).await;
    host.says("stopped the command: the lock was lost").await;
    assert!(!is_alive(&daemon));
    let daemon = host.line().await.strip_suffix(" 2").unwrap().to_owned();
    host.signal(Signal::KILL);
    eventually("the watchdog has killed the job", async || !is_alive(&daemon)).await;
}

#[tokio::test]
async fn each_run_gets_the_terminal_with_no_signal_blocked_and_ctrl_c_ends_them() {
    let ctl = Ctl::zookeeper().await;
    let job = ["/l", "--", "grep", "--line-buffered", "-h", "SigBlk", "/proc/self/status"];
    let mut host = ctl.on_terminal(BINARY, &[OFTEN, &job, &["-"]].concat());
    for keys in ["\x04", "\x04", "\x03"] {
        host.until("SigBlk:\t").await;
        assert_eq!(host.until("\r").await, "0000000000000000");
        host.write(keys);
    }
    host.wait().await.fails(-2, "");
    assert_eq!(last_run(&ctl).await["outcome"], "interrupted");
}

#[tokio::test]
async fn times_that_cannot_be_are_refused_with_the_cause() {
    let ctl = Ctl::zookeeper().await;
    for (options, cause) in [
        (&[][..], "--every"),
        (&["--every", "0s"], "1 ms or more"),
        (&["--every", "5"], "a number and a unit"),
        (&["--every", "1h", "--zone", "Europe/Berlin"], "cannot be used with"),
        (&["--at", "61 * * * *"], "61 * * * *"),
        (&["--at", "@daily", "--zone", "Europe/Atlantis"], "Europe/Atlantis"),
    ] {
        start(&ctl, &[&["cron"], options].concat(), "true").finish().await.fails(2, cause);
    }
    assert_eq!(ctl.ok(&["ls", "/"]).await, "");
}
