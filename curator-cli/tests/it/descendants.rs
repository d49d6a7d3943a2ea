//! However a holder's turn ends, all that its command has started is dead before the next turn.

use curator_test::{ScratchDir, ZooKeeper, eventually};
use rustix::process::{Signal, kill_process, kill_process_group};

use crate::locks::{children, is_alive, start, successor, until_queue_is};
use crate::support::{Ctl, Running};

/// Starts processes that ignore SIGTERM: in the command's group, under `timeout`, in a session of
/// their own, as a daemon, and under a name that looks like the fields of `/proc/PID/stat`.
///
/// It prints their ids and then its own, a line each, and exits with 3 when stdin ends.
const SCATTER: &str = r#"
    stay='trap "" TERM; echo $$; exec sleep 300'
    ln -s "$(command -v bash)" "$DIR/a) S 1 1 1"
    sh -c "$stay" &
    timeout 300 sh -c "$stay" &
    setsid sh -c "$stay" &
    (setsid sh -c "sh -c '$stay' &" &)
    setsid "$DIR/a) S 1 1 1" -c 'trap "" TERM; echo $$; sleep 300; true' &
    echo $$; cat; exit 3"#;

/// A holder that runs [`SCATTER`].
struct Scattered {
    holder: Running,
    pids: String,
    _folder: ScratchDir,
}

impl Scattered {
    async fn start(ctl: &Ctl, command: &[&str], prelude: &str) -> Self {
        let folder = ScratchDir::new().expect("there is room for a folder");
        let script = format!("{prelude}\n{SCATTER}");
        let mut holder = start(&ctl.env("DIR", folder.path()), command, &script);
        let mut pids = Vec::new();
        for _ in 0..6 {
            pids.push(holder.line().await);
        }
        assert!(pids.iter().all(|pid| is_alive(pid)), "{pids:?}");
        Self { holder, pids: pids.join(" "), _folder: folder }
    }

    /// Queues a holder that fails if one of the processes is alive when its turn comes.
    async fn successor(&self, ctl: &Ctl) -> Running {
        let next = successor(ctl, &self.pids);
        until_queue_is(ctl, &["holder", "waiter"]).await;
        next
    }
}

const QUICK: &[&str] = &["lock", "--kill-after", "0.1s"];

#[tokio::test]
async fn when_the_command_exits() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, QUICK, "").await;
    let next = job.successor(&ctl).await;
    job.holder.finish().await.fails(3, "");
    next.finish().await.ok();
}

#[tokio::test]
async fn after_sigterm() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, QUICK, "").await;
    let next = job.successor(&ctl).await;
    job.holder.signal(Signal::TERM);
    job.holder.wait().await.fails(143, "");
    next.finish().await.ok();
}

#[tokio::test]
async fn sigterm_reaches_a_job_under_timeout_that_the_script_waits_for() {
    let script = r#"trap : TERM
        timeout 300 sh -c 'trap "echo tidied; exit" TERM; echo up; while :; do sleep 0.1; done'
        exit 7"#;
    let mut holder = start(&Ctl::zookeeper().await, &["lock", "--kill-after", "1h"], script);
    holder.line().await;
    holder.signal(Signal::TERM);
    assert!(holder.wait().await.fails(7, "").text().starts_with("tidied\n"));
}

#[tokio::test]
async fn when_the_holder_is_cut_off() {
    let server = ZooKeeper::shared().await;
    let (proxy, namespace) = (server.proxy(), server.unique_path());
    let ctl = Ctl::bare().env("CURATOR_CONNECT", server.connect_string() + &namespace);
    server.probe().await.create(&namespace, b"").await.unwrap();
    let remote = ctl.env("CURATOR_CONNECT", proxy.connect_string() + &namespace);
    let command = ["lock", "--session-timeout", "20s", "--kill-after", "1h"];
    let job = Scattered::start(&remote, &command, r#"trap "echo term" TERM"#).await;
    let next = job.successor(&ctl).await;
    proxy.silence();
    assert_eq!(job.holder.wait().await.fails(125, "stopped the command").text(), "term\n");
    next.finish().await.ok();
}

#[tokio::test]
async fn while_curatorctl_is_paused() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, &["elect", "--session-timeout", "20s"], "").await;
    let next = successor(&ctl, &job.pids);
    job.holder.pause();
    next.finish().await.ok();
    job.holder.signal(Signal::CONT);
    job.holder.wait().await.fails(125, "the lock was lost");
}

#[tokio::test]
async fn when_curatorctl_is_killed() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, &["lock"], "").await;
    let watchdog = children(job.holder.pid())[0].as_raw_nonzero().to_string();
    kill_process_group(job.holder.pid(), Signal::KILL).unwrap();
    eventually("the watchdog has finished", async || !is_alive(&watchdog)).await;
    assert!(!job.pids.split(' ').any(is_alive));
    until_queue_is(&ctl, &["holder"]).await;
}

#[tokio::test]
async fn when_the_node_is_deleted() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, &["lock", "--kill-after", "1h"], "").await;
    ctl.ok(&["rm", "-r", "/l"]).await;
    job.holder.wait().await.fails(125, "node was deleted");
    assert!(!job.pids.split(' ').any(is_alive));
}

#[tokio::test]
async fn when_the_watchdog_is_killed() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, QUICK, "").await;
    let next = job.successor(&ctl).await;
    kill_process(children(job.holder.pid())[0], Signal::KILL).unwrap();
    job.holder.wait().await.fails(125, "its watchdog has ended");
    next.finish().await.ok();
}

#[tokio::test]
async fn a_command_that_signals_its_parent_does_not_disarm_the_watchdog() {
    let ctl = Ctl::zookeeper().await;
    let job = Scattered::start(&ctl, QUICK, "kill -TERM $PPID; kill -STOP $PPID").await;
    let next = job.successor(&ctl).await;
    job.holder.finish().await.fails(3, "");
    next.finish().await.ok();
}

#[tokio::test]
async fn processes_that_keep_forking_into_new_sessions_are_caught() {
    // Each generation starts the next and exits. They share one `flock`, which is free only once all
    // are dead. Should they escape, they stop when the folder is removed.
    let script = r#"export HOP='trap "" TERM; [ -d "$DIR" ] && setsid sh -c "$HOP" &'
        exec 9> "$DIR/shared"; flock 9
        for _ in 1 2 3; do sh -c "$HOP"; done; echo up; cat"#;
    let folder = ScratchDir::new().unwrap();
    let ctl = Ctl::zookeeper().await.env("DIR", folder.path());
    let mut holder = start(&ctl, QUICK, script);
    holder.line().await;
    let next = start(&ctl, &["lock"], r#"flock --nonblock "$DIR/shared" true"#);
    until_queue_is(&ctl, &["holder", "waiter"]).await;
    holder.finish().await.ok();
    next.finish().await.ok();
}

#[tokio::test]
async fn children_that_the_shell_left_to_curatorctl_are_not_part_of_the_job() {
    let ctl = Ctl::zookeeper().await;
    for (end, code) in [("exit 3", 3), ("kill -KILL $PPID; sleep 300", 125)] {
        let script = format!(r#"exec > >(cat; echo spared); exec "$0" lock /l -- sh -c '{end}'"#);
        assert_eq!(ctl.shell(&script).finish().await.fails(code, "").text(), "spared\n");
    }
}
