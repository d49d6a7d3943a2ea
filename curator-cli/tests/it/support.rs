//! Runs the binary with pipes or on a terminal.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use curator_recipes::Curator;
use curator_test::{BookKeeper, ZooKeeper, eventually, eventually_some};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::OnceCell;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_curatorctl");

/// A real server beside the shared one. It enforces quotas.
pub(crate) async fn other_ensemble() -> &'static ZooKeeper {
    static SERVER: OnceCell<ZooKeeper> = OnceCell::const_new();
    SERVER
        .get_or_init(|| ZooKeeper::builder().jvm_flag("-Dzookeeper.enforceQuota=true").start())
        .await
}

/// The environment that `curatorctl` runs in. Nothing but `PATH` comes from the test's own.
#[derive(Clone)]
pub(crate) struct Ctl {
    variables: Vec<(OsString, OsString)>,
}

impl Ctl {
    pub(crate) const PASSWORD: &str = "correct horse";

    /// Knows no servers. Its timeouts suit a slow machine.
    pub(crate) fn bare() -> Self {
        stop_passing_on_ignored_signals();
        Self { variables: Vec::new() }
            .env("PATH", std::env::var_os("PATH").expect("there is a PATH"))
            .env("TERM", "xterm")
            .env("CURATOR_SESSION_TIMEOUT", "2m")
            .env("CURATOR_CONNECTION_TIMEOUT", "1m")
    }

    /// Sees an empty chroot of its own on the shared ZooKeeper server.
    pub(crate) async fn zookeeper() -> Self {
        Self::chrooted(&ZooKeeper::shared().await.connect_string()).await
    }

    /// As [`zookeeper`](Self::zookeeper), through another address, such as a proxy's.
    pub(crate) async fn chrooted(address: &str) -> Self {
        Self::in_new_chroot(ZooKeeper::shared().await, address).await
    }

    /// Sees an empty chroot of its own on the [`other_ensemble`].
    pub(crate) async fn other_ensemble() -> Self {
        let server = other_ensemble().await;
        Self::in_new_chroot(server, &server.connect_string()).await
    }

    async fn in_new_chroot(server: &ZooKeeper, address: &str) -> Self {
        let chroot = server.unique_path();
        server.probe().await.create(&chroot, b"").await.expect("the chroot is new");
        Self::bare().env("CURATOR_CONNECT", format!("{address}{chroot}"))
    }

    /// Logs in as `name`, with [`PASSWORD`](Self::PASSWORD).
    pub(crate) fn user(&self, name: &str) -> Self {
        self.env("CURATOR_USER", name).env("CURATOR_PASSWORD", Self::PASSWORD)
    }

    /// A client with no login that sees the same nodes.
    pub(crate) async fn client(&self) -> Curator {
        let builder = Curator::builder(self.variable("CURATOR_CONNECT"));
        builder.session_timeout(Duration::from_secs(120)).connect().await.expect("the server is up")
    }

    /// Knows only the URI of the shared bookies.
    pub(crate) async fn bookkeeper() -> Self {
        Self::bare().env("CURATOR_LEDGER_URI", BookKeeper::shared().await.uri())
    }

    pub(crate) fn env(&self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut changed = self.clone();
        changed.variables.push((name.into(), value.as_ref().into()));
        changed
    }

    pub(crate) fn variable(&self, name: &str) -> &str {
        let variable = self.variables.iter().rfind(|(known, _)| known == name);
        variable.and_then(|(_, value)| value.to_str()).expect("the variable is set")
    }

    /// Starts a script in which `$0` is [`BINARY`], and any failure fails a pipeline.
    pub(crate) fn shell(&self, script: &str) -> Running {
        self.spawn_program("bash", &["-o", "pipefail", "-c", script, BINARY])
    }

    /// Runs to the end with no input.
    pub(crate) async fn run(&self, arguments: &[impl AsRef<OsStr>]) -> Finished {
        self.spawn(arguments).finish().await
    }

    /// Runs to a successful end, and gives the output.
    pub(crate) async fn ok(&self, arguments: &[impl AsRef<OsStr>]) -> String {
        self.run(arguments).await.ok().text()
    }

    /// Runs to the end with `input` on stdin.
    pub(crate) async fn feed(&self, arguments: &[&str], input: impl Into<Vec<u8>>) -> Finished {
        let mut running = self.spawn(arguments);
        let (mut stdin, input) = (running.stdin.take().expect("stdin is open"), input.into());
        thread::spawn(move || stdin.write_all(&input));
        running.finish().await
    }

    /// Starts with pipes for all three streams.
    pub(crate) fn spawn(&self, arguments: &[impl AsRef<OsStr>]) -> Running {
        self.spawn_program(BINARY, arguments)
    }

    /// As [`spawn`](Self::spawn), for a program such as a shell that then runs [`BINARY`].
    pub(crate) fn spawn_program(&self, program: &str, arguments: &[impl AsRef<OsStr>]) -> Running {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.variables.clone()).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("the program starts");
        Running {
            stdin: Some(Box::new(child.stdin.take().expect("stdin is piped"))),
            stdout: Capture::start(child.stdout.take().expect("stdout is piped")),
            stderr: Capture::start(child.stderr.take().expect("stderr is piped")),
            child,
        }
    }

    /// Starts `program` on a terminal of its own. The screen counts as its stdout.
    pub(crate) fn on_terminal(&self, program: &str, arguments: &[impl AsRef<OsStr>]) -> Running {
        let (pty, pts) = pty_process::blocking::open().expect("a terminal is free");
        pty.resize(pty_process::Size::new(24, 120)).expect("a terminal has a size");
        let command = pty_process::blocking::Command::new(program).args(arguments);
        let child = command.env_clear().envs(self.variables.clone()).spawn(pts);
        let keyboard = File::from(pty.as_fd().try_clone_to_owned().expect("a descriptor is free"));
        Running {
            child: child.expect("the program starts"),
            stdin: Some(Box::new(keyboard)),
            stdout: Capture::start(pty),
            stderr: Capture::start(std::io::empty()),
        }
    }
}

/// Keeps child processes from inheriting ignored signals. SIGHUP is ignored under `nohup`, and
/// SIGINT after `&` in a script, and children would ignore them too. So this catches those signals
/// and discards them, because a caught signal returns to its default in a child.
fn stop_passing_on_ignored_signals() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let Some(mask) = status.lines().find_map(|line| line.strip_prefix("SigIgn:")) else { return };
    let ignored = u128::from_str_radix(mask.trim(), 16).expect("the mask is hexadecimal");
    for number in (1..32).filter(|number| ignored >> (number - 1) & 1 == 1) {
        // The handler outlives the stream.
        drop(signal(SignalKind::from_raw(number)).expect("what can be ignored can be caught"));
    }
}

/// All that has come out of a stream so far.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
    /// How much the test has consumed.
    seen: usize,
}

impl Capture {
    fn start(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(count @ 1..) = stream.read(&mut buffer) {
                sink.lock().extend(&buffer[..count]);
            }
        });
        Self { bytes, reader, seen: 0 }
    }

    /// Consumes up to the next `marker`, and gives what came before it.
    async fn until(&mut self, marker: &str) -> Result<String, String> {
        let find = async || {
            let has_ended = self.reader.is_finished();
            let rest = &self.bytes.lock()[self.seen..];
            match rest.windows(marker.len()).position(|window| window == marker.as_bytes()) {
                Some(at) => Some(Ok(rest[..at].to_vec())),
                None => has_ended.then(|| Err(String::from_utf8_lossy(rest).into_owned())),
            }
        };
        let before = eventually_some(&format!("{marker:?} is printed"), find).await?;
        self.seen += before.len() + marker.len();
        Ok(String::from_utf8_lossy(&before).into_owned())
    }

    async fn rest(&self) -> Vec<u8> {
        eventually("the output ends", async || self.reader.is_finished()).await;
        self.bytes.lock()[self.seen..].to_vec()
    }
}

/// A process that is killed when this is dropped.
pub(crate) struct Running {
    child: Child,
    stdin: Option<Box<dyn Write + Send>>,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).expect("the process is not reaped yet");
    }

    /// Sends SIGSTOP, and returns once all threads stand still.
    pub(crate) fn pause(&self) {
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options).expect("the process is our child");
    }

    /// Waits for `marker` on stderr.
    pub(crate) async fn says(&mut self, marker: &str) {
        self.stderr.until(marker).await.expect("stderr has the marker");
    }

    pub(crate) fn write(&mut self, input: impl AsRef<[u8]>) {
        self.stdin.as_mut().expect("stdin is open").write_all(input.as_ref()).expect("it is read");
    }

    /// Waits for the next line of stdout.
    pub(crate) async fn line(&mut self) -> String {
        self.until("\n").await
    }

    /// Waits for `marker` on stdout, and gives what came before it.
    pub(crate) async fn until(&mut self, marker: &str) -> String {
        match self.stdout.until(marker).await {
            Ok(before) => before,
            Err(rest) => {
                let stderr = self.stderr.rest().await;
                panic!("no {marker:?} in {rest:?}; stderr: {}", String::from_utf8_lossy(&stderr))
            }
        }
    }

    pub(crate) fn close_stdin(&mut self) {
        self.stdin = None;
    }

    /// Closes stdin and waits for the end.
    pub(crate) async fn finish(mut self) -> Finished {
        self.close_stdin();
        self.wait().await
    }

    /// Waits for the end while stdin stays open.
    pub(crate) async fn wait(mut self) -> Finished {
        let ended = async || self.child.try_wait().expect("only this value reaps its child");
        let status = eventually_some("the process ends", ended).await;
        Finished {
            code: status.code().or(status.signal().map(|signal| -signal)).expect("it has ended"),
            stdout: self.stdout.rest().await,
            stderr: String::from_utf8(self.stderr.rest().await).expect("stderr is text"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// How a process ended, and the output that the test had not consumed yet.
pub(crate) struct Finished {
    /// The exit code, or minus the signal that killed it.
    pub(crate) code: i32,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        self.fails(0, "")
    }

    /// Checks the exit code, and that stderr mentions `cause`.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == code && self.stderr.contains(cause),
            "expected exit {code} and {cause:?}, got {}\nstdout: {:.2000}\nstderr: {}",
            self.code,
            String::from_utf8_lossy(&self.stdout),
            self.stderr,
        );
        self
    }

    #[track_caller]
    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.stdout.clone()).expect("stdout is text")
    }

    /// The objects on stdout, one a line.
    #[track_caller]
    pub(crate) fn json(&self) -> Vec<Value> {
        let parse = |line| Value::Object(serde_json::from_str(line).expect("a line is an object"));
        self.text().lines().map(parse).collect()
    }
}
