//! Processes and folders that end with their owner.
//!
//! Destructors do not run for statics or after SIGKILL, but the kernel always closes a dead
//! process's pipes. So each process and folder has a watchdog, which is a shell that reads from a
//! pipe. The owner holds the other end. When that closes, the shell kills the process or removes
//! the folder.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "unsupported.rs")]
mod system;

use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};

use curator_client::Deadline;
use tempfile::TempDir;

use self::system::Watchdog;
use crate::error::{Context, Error, Result};
use crate::wait::Backoff;

/// What a signal tells a process.
#[derive(Clone, Copy)]
enum Control {
    Terminate,
    Pause,
    Resume,
}

/// A child process that is killed, with its descendants, when this is dropped or its owner dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    watchdog: Watchdog,
}

/// How a tool ended and what it printed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    /// The exit status.
    pub status: ExitStatus,
    /// Standard output and standard error, interleaved.
    pub text: String,
}

impl Process {
    /// Starts `command` in a process group of its own.
    ///
    /// # Errors
    ///
    /// If the program cannot be started.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let program = Path::new(command.get_program()).to_owned();
        let watchdog = Watchdog::spawn("kill -s KILL 0", &program)?;
        watchdog.adopt(&mut command);
        let child = command.spawn().context(format!("start {}", program.display()))?;
        Ok(Self { child, watchdog })
    }

    /// Runs `command` to its end, with no input.
    ///
    /// # Errors
    ///
    /// If the program cannot be started or is still running at `limit`.
    pub async fn run(mut command: Command, limit: impl Into<Deadline>) -> Result<Output> {
        let program = command.get_program().display().to_string();
        let (mut reader, writer) = io::pipe().context("open a pipe")?;
        command.stdin(Stdio::null());
        command.stdout(writer.try_clone().context("share a pipe")?).stderr(writer);
        let mut process = Self::spawn(command)?;
        let reading = tokio::task::spawn_blocking(move || {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        });
        let status = limit.into().run(process.wait()).await;
        drop(process);
        let text = reading.await.context("read a pipe")?.context("read a pipe")?;
        match status {
            Some(status) => Ok(Output { status, text }),
            None => Err(Error::process(format!("{program} did not end in time"), &text)),
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Takes the pipes to the process's input and from its output. `None` if the command did not
    /// ask for both, or if they have been taken.
    pub fn take_pipes(&mut self) -> Option<(ChildStdin, ChildStdout)> {
        self.child.stdin.take().zip(self.child.stdout.take())
    }

    /// The exit status, if the process has ended.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("only this value reaps its child")
    }

    /// Waits for the process to end.
    pub async fn wait(&mut self) -> ExitStatus {
        let mut backoff = Backoff::default();
        loop {
            match self.status() {
                Some(status) => return status,
                None => backoff.pause().await,
            }
        }
    }

    /// Asks the process to end, with SIGTERM.
    pub fn terminate(&mut self) {
        self.signal(Control::Terminate);
        self.resume();
    }

    /// Ends the process with SIGKILL, and returns once it is gone.
    pub fn kill(&mut self) {
        self.watchdog.kill_group();
        _ = self.child.kill();
        _ = self.child.wait();
    }

    /// Freezes the process with SIGSTOP, and returns once all its threads stand still.
    pub fn pause(&mut self) {
        self.signal(Control::Pause);
    }

    /// Lets a paused process go on.
    pub fn resume(&mut self) {
        self.signal(Control::Resume);
    }

    /// Does nothing once the child has ended, because the system may have given its id to another
    /// process.
    fn signal(&mut self, control: Control) {
        if self.status().is_none() {
            self.watchdog.signal(&self.child, control);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A temporary folder that is removed when this is dropped or its owner dies.
#[derive(Debug)]
pub struct ScratchDir {
    dir: TempDir,
    watchdog: Watchdog,
}

impl ScratchDir {
    /// Makes a folder in the system's temporary directory.
    ///
    /// # Errors
    ///
    /// If the folder cannot be made.
    pub fn new() -> Result<Self> {
        Self::new_in(&std::env::temp_dir())
    }

    /// Makes a folder in `parent`.
    ///
    /// # Errors
    ///
    /// If the folder cannot be made.
    pub fn new_in(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("curator-test-")
            .tempdir_in(parent)
            .context(format!("make a folder in {}", parent.display()))?;
        let watchdog = Watchdog::spawn(r#"rm -rf -- "$1""#, dir.path())?;
        Ok(Self { dir, watchdog })
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// A copy of the watchdog's pipe, to use as standard input of a process that writes to this
    /// folder. The watchdog then also waits for that process to die, so no new file can appear
    /// while it removes the folder.
    pub(crate) fn lifeline(&self) -> Result<Stdio> {
        self.watchdog.lifeline().map(Stdio::from).context("share a pipe")
    }
}
