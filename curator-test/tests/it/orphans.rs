//! A server that sits in a static, where no destructor reaches it, must still end with its owner.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use curator_test::{Process, ZooKeeper, eventually};
use rustix::process::{Pid, Signal, kill_process_group};

/// Set in the copy of this test binary that plays the owner.
const OWNER: &str = "CURATOR_TEST_PLAY_OWNER";

/// Runs `test` again as the owner of a server, and ends it by `signal` or else by a panic.
async fn check(test: &str, signal: Option<Signal>, paused: bool) {
    if std::env::var_os(OWNER).is_some() {
        let server = ZooKeeper::shared().await.server(0);
        if paused {
            server.pause();
        }
        println!("\nserver\t{}\t{}", server.address(), server.dir().display());
        std::io::stdin().lines().next();
        panic!("the owner fails");
    }

    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&format!("orphans::{test}"), "--exact", "--nocapture"]).env(OWNER, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut owner = command.spawn().unwrap();
    let mut lines = BufReader::new(owner.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("server\t")).unwrap();
    let [_, address, dir] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
    // The kernel accepts connections for a paused JVM too, so the port tells whether it exists.
    let alive = || TcpStream::connect(address).is_ok();
    assert!(alive() && Path::new(dir).exists());

    if let Some(signal) = signal {
        // A terminal signals the whole group.
        kill_process_group(Pid::from_child(&owner), signal).unwrap();
    }
    assert!(!owner.wait().unwrap().success());
    eventually("the folder goes", async || !Path::new(dir).exists()).await;
    eventually("the JVM goes", async || !alive()).await;
}

#[tokio::test]
async fn nothing_outlives_a_panic() {
    check("nothing_outlives_a_panic", None, false).await;
}

#[tokio::test]
async fn nothing_outlives_ctrl_c() {
    check("nothing_outlives_ctrl_c", Some(Signal::INT), false).await;
}

#[tokio::test]
async fn a_paused_server_does_not_outlive_sigkill() {
    check("a_paused_server_does_not_outlive_sigkill", Some(Signal::KILL), true).await;
}

#[tokio::test]
async fn a_tool_that_hangs_is_ended_with_its_children() {
    let mut command = Command::new("sh");
    command.args(["-c", "sleep 1000 & wait"]);
    // This returns only when nobody holds the output pipe, `sleep` included.
    let error = Process::run(command, Duration::from_millis(200)).await.unwrap_err();
    assert!(error.to_string().starts_with("sh did not end in time"), "{error}");
}
