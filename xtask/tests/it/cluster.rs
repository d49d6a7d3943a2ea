use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{text, xtask};

#[test]
fn a_command_gets_the_cluster_and_keeps_its_output_and_status() {
    // Without `-waitforconnection`, another thread prints the session's first event amid the list.
    let script = r#"
        java="${JAVA_HOME:+$JAVA_HOME/bin/}java"
        "$java" -XX:TieredStopAtLevel=1 -cp "$CURATOR_SERVER_CLASSPATH" org.apache.zookeeper.ZooKeeperMain \
            -waitforconnection -server "$CURATOR_CONNECT" ls /ledgers/available 2>/dev/null | grep '^\['
        echo "$CURATOR_LEDGER_URI"
        echo "$1"
        exit 7"#;
    let arguments = ["cluster", "--zookeepers", "2", "--bookies", "1", "--", "sh", "-c", script];
    let output = xtask(&arguments).args(["sh", "$HOME *"]).output().unwrap();
    assert_eq!(output.status.code(), Some(7), "{}", text(&output.stderr));
    let [bookies, uri, word] = text(&output.stdout).lines().collect::<Vec<_>>()[..] else {
        panic!("{output:?}");
    };
    assert!(bookies.starts_with("[127.0.0.1:") && bookies.ends_with(", readonly]"), "{bookies}");
    assert_eq!(word, "$HOME *");
    let servers = uri.strip_prefix("zk+hierarchical://").unwrap().strip_suffix("/ledgers").unwrap();
    assert_eq!(servers.split(';').filter(|server| TcpStream::connect(server).is_err()).count(), 2);
}

/// Starts a cluster without bookies, and returns once the first line is printed.
fn start(command: &[&str]) -> (Child, String) {
    let mut cluster = xtask(&["cluster", "--bookies", "0"]);
    let mut cluster =
        cluster.args(command).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let line = BufReader::new(cluster.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    (cluster, line)
}

fn end(mut cluster: Child, signal: Signal) -> Option<i32> {
    kill_process(Pid::from_child(&cluster), signal).unwrap();
    cluster.wait().unwrap().code()
}

#[test]
fn a_cluster_stays_up_until_ctrl_c() {
    let (cluster, line) = start(&[]);
    let address = line.strip_prefix("export CURATOR_CONNECT=").unwrap();
    let was_up = TcpStream::connect(address).is_ok();
    assert_eq!(end(cluster, Signal::INT), Some(130));
    assert!(was_up && TcpStream::connect(address).is_err());
}

#[test]
fn signals_reach_the_command() {
    let script = "trap 'kill $!; kill -s USR1 $$' TERM; sleep 600 & echo ready; wait";
    let (cluster, _) = start(&["--", "sh", "-c", script]);
    assert_eq!(end(cluster, Signal::TERM), Some(128 + Signal::USR1.as_raw()));
}

#[test]
fn a_missing_command_is_named() {
    let output = xtask(&["cluster", "--bookies", "0", "--", "no-such-program"]).output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert!(text(&output.stderr).contains(r#"cannot run "no-such-program""#));
}

#[test]
fn sizes_past_the_limits_are_refused() {
    for (flag, size, limits) in [
        ("--zookeepers", "0", "1..=9"),
        ("--zookeepers", "10", "1..=9"),
        ("--bookies", "17", "0..=16"),
        ("--bookies", "-1", "0..=16"),
    ] {
        let output = xtask(&["cluster", flag, size]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(text(&output.stderr).contains(limits), "{output:?}");
    }
}
