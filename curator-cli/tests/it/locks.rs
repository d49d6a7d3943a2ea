//! `lock`, `elect` and `who`. These tests look at processes through `/proc`.

use std::fs;

use curator_test::{ScratchDir, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{BINARY, Ctl, Running};

/// Prints its token, and holds until stdin ends.
const HOLD: &str = r#"echo "${CURATOR_FENCING_TOKEN-none}"; cat"#;

pub(crate) fn start(ctl: &Ctl, command: &[&str], script: &str) -> Running {
    ctl.spawn(&[command, &["/l", "--", "sh", "-c", script]].concat())
}

async fn who(ctl: &Ctl) -> Vec<Value> {
    ctl.run(&["who", "/l", "--json"]).await.ok().json()
}

pub(crate) async fn until_queue_is(ctl: &Ctl, states: &[&str]) {
    let matches = async || who(ctl).await.iter().map(|one| &one["state"]).eq(states);
    eventually(&format!("the queue is {states:?}"), matches).await;
}

pub(crate) fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("(zombie)"))
}

/// The children of a process, zombies included.
pub(crate) fn children(parent: Pid) -> Vec<Pid> {
    let line = format!("\nPPid:\t{}\n", parent.as_raw_nonzero());
    let is_child = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains(&line))
    };
    let entries = fs::read_dir("/proc").expect("this is Linux").flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(is_child).filter_map(Pid::from_raw).collect()
}

/// Starts the next holder, which fails if one of the processes is alive when it gets the lock.
pub(crate) fn successor(ctl: &Ctl, pids: &str) -> Running {
    assert!(pids.split(' ').all(|pid| pid.parse::<u32>().is_ok()), "{pids}");
    start(
        ctl,
        &["lock"],
        &format!(
            "! for pid in {pids}; do grep -s ^State: /proc/$pid/status; done | grep -v zombie"
        ),
    )
}

#[tokio::test]
async fn holders_take_turns_with_rising_tokens() {
    for (command, kind) in
        [(&["lock"][..], "exclusive"), (&["lock", "--write"], "write"), (&["elect"], "leader")]
    {
        let ctl = Ctl::zookeeper().await;
        let mut first = start(&ctl, &[command, &["--id", "the\nfirst"]].concat(), HOLD);
        let token: i64 = first.line().await.parse().unwrap();
        let mut second = start(&ctl, command, HOLD);
        until_queue_is(&ctl, &["holder", "waiter"]).await;
        assert_eq!(who(&ctl).await[0]["fencing_token"], token);
        let listed = ctl.ok(&["who", "/l"]).await;
        let rows: Vec<Vec<_>> = listed.lines().map(|line| line.split('\t').collect()).collect();
        assert_eq!([rows[0][0], rows[0][1], rows[0][3]], ["holder", kind, "the\\nfirst"]);
        assert!(rows[1][3].starts_with(&format!("{}@", second.pid().as_raw_nonzero())));

        assert_eq!(first.finish().await.ok().stderr, "");
        assert!(second.line().await.parse::<i64>().unwrap() > token);
        second.finish().await.ok();
        assert_eq!(ctl.ok(&["who", "/l"]).await, "");
    }
}

#[tokio::test]
async fn shared_holders_and_permits_overlap_and_get_no_token() {
    for (sharing, excluded) in [
        (&["lock", "--shared"][..], &["lock"][..]),
        (&["lock", "--permits", "2"], &["lock", "--permits=2"]),
    ] {
        let ctl = Ctl::zookeeper().await.env("CURATOR_FENCING_TOKEN", "of an outer lock");
        let mut holders = [start(&ctl, sharing, HOLD), start(&ctl, sharing, HOLD)];
        for holder in &mut holders {
            assert_eq!(holder.line().await, "none");
        }
        let waiter = start(&ctl, excluded, "true");
        until_queue_is(&ctl, &["holder", "holder", "waiter"]).await;
        for holder in holders {
            holder.finish().await.ok();
        }
        waiter.finish().await.ok();
    }
}

#[tokio::test]
async fn arguments_and_statuses_pass_through_untouched() {
    let ctl = Ctl::zookeeper().await;
    let printed = ctl.ok(&["lock", "/l", "--", "printf", "[%s]", "$HOME; *", "", "--json"]).await;
    assert_eq!(printed, "[$HOME; *][][--json]");
    start(&ctl, &["lock"], "echo oops >&2; exit 42").finish().await.fails(42, "oops");
    start(&ctl, &["elect"], "kill -KILL $$").finish().await.fails(137, "");
    start(&ctl, &["lock"], "kill -PIPE $$").finish().await.fails(141, "");
    ctl.run(&["lock", "/l", "--", "echo hello"]).await.fails(127, "cannot run echo hello");
    ctl.run(&["lock", "/l", "--", "/"]).await.fails(126, "cannot run /");
    assert_eq!(ctl.ok(&["who", "/l"]).await, "");
}

#[tokio::test]
async fn signals_reach_the_command_while_the_lock_stays_held() {
    let ctl = Ctl::zookeeper().await;
    let script = r#"for s in HUP INT QUIT USR1 USR2; do trap "echo $s" $s; done; echo up; while :; do read _; done"#;
    let mut holder = start(&ctl, &["lock"], script);
    holder.line().await;
    for (signal, name) in [
        (Signal::HUP, "HUP"),
        (Signal::INT, "INT"),
        (Signal::INT, "INT"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
    ] {
        holder.signal(signal);
        assert_eq!(holder.line().await, name);
    }
    assert_eq!(who(&ctl).await.len(), 1);
    holder.signal(Signal::TERM);
    holder.wait().await.fails(143, "");
    assert_eq!(ctl.ok(&["who", "/l"]).await, "");
}

#[tokio::test]
async fn nohup_covers_the_command_too() {
    let ctl = Ctl::zookeeper().await;
    let script = "echo up; read _; kill -HUP $$; echo survived";
    let mut nohup = ctl.spawn_program("nohup", &[BINARY, "lock", "/l", "--", "sh", "-c", script]);
    nohup.line().await;
    nohup.signal(Signal::HUP);
    assert_eq!(nohup.finish().await.ok().text(), "survived\n");
}

#[tokio::test]
async fn a_waiter_that_gives_up_leaves_no_node() {
    for command in [&["lock"][..], &["lock", "--permits", "1"], &["elect"]] {
        let ctl = Ctl::zookeeper().await;
        let within = |timeout| [command, &["--timeout", timeout]].concat();
        let mut holder = start(&ctl, &within("1ms"), HOLD);
        holder.line().await;
        for timeout in ["0", "0.3s"] {
            let late = start(&ctl, &within(timeout), "echo ran").finish().await;
            assert_eq!(late.fails(124, "still taken").text(), "");
        }
        let waiter = start(&ctl, command, "echo ran");
        until_queue_is(&ctl, &["holder", "waiter"]).await;
        waiter.signal(Signal::INT);
        assert_eq!(waiter.wait().await.fails(130, "").text(), "");
        assert_eq!(who(&ctl).await.len(), 1);

        let patient = start(&ctl, &within("1m"), "echo ran");
        until_queue_is(&ctl, &["holder", "waiter"]).await;
        holder.finish().await.ok();
        assert_eq!(patient.finish().await.ok().text(), "ran\n");
    }
}

#[tokio::test]
async fn leftovers_are_dead_before_the_lock_is_released() {
    let ctl = Ctl::zookeeper().await;
    let mut holder = start(
        &ctl,
        &["lock", "--kill-after", "1s"],
        r#"trap "" TERM; sleep 300 & echo $!; cat; exit 3"#,
    );
    let next = successor(&ctl, &holder.line().await);
    until_queue_is(&ctl, &["holder", "waiter"]).await;
    holder.finish().await.fails(3, "");
    next.finish().await.ok();

    let polite = r#"(trap "echo tidied; exit" TERM; echo up; while :; do sleep 0.1; done) & cat"#;
    let mut holder = start(&ctl, &["lock", "--kill-after", "1m"], polite);
    holder.line().await;
    assert_eq!(holder.finish().await.ok().text(), "tidied\n");
}

#[tokio::test]
async fn no_zombie_is_left_for_an_init_that_does_not_reap() {
    // The outer holder's watchdog adopts orphans, and reaps none while it is paused.
    let script = format!(r#"echo up; read _; "{BINARY}" lock /inner -- true; echo $?; cat"#);
    let mut outer = start(&Ctl::zookeeper().await, &["lock"], &script);
    outer.line().await;
    outer.pause();
    let init = children(outer.pid())[0];
    kill_process(init, Signal::STOP).unwrap();
    let before = children(init);
    outer.write("\n");
    assert_eq!(outer.line().await, "0");
    assert_eq!(children(init), before);
    outer.signal(Signal::CONT);
    outer.finish().await.ok();
}

#[tokio::test]
async fn a_script_saved_with_crlf_is_not_called_missing() {
    let (ctl, folder) = (Ctl::zookeeper().await, ScratchDir::new().unwrap());
    // A shell writes the file. If this process wrote it, a child forked by another test could
    // inherit the open file, and Linux refuses to run a file that is open for writing.
    let script = r#"cd "$DIR"; printf '#!/bin/sh\r\n' > job; chmod +x job; "$0" lock /l -- ./job"#;
    ctl.env("DIR", folder.path()).shell(script).finish().await.fails(126, "CRLF");
}
