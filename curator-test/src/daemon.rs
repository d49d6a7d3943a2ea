use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Context, Error, Result};
use crate::java;
use crate::process::{Output, Process, ScratchDir};
use crate::wait::{Backoff, within};

/// Many JVMs may be starting at once on few cores.
const START_LIMIT: Duration = Duration::from_secs(240);

/// What the builders of all servers let their users change.
#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub(crate) properties: Vec<(String, String)>,
    pub(crate) flags: Vec<String>,
    pub(crate) parent: Option<PathBuf>,
}

impl Options {
    pub(crate) fn set(&mut self, key: impl Into<String>, value: impl ToString) {
        self.properties.push((key.into(), value.to_string()));
    }
}

/// A JVM with its own folder and log. It runs a ZooKeeper server, a bookie or a tool such as
/// autorecovery. Dropping it kills the JVM and removes the folder.
#[derive(Debug)]
pub struct Daemon {
    name: String,
    class_path: String,
    arguments: Vec<String>,
    // Declared before the folder, so that the JVM is dead when that is removed.
    state: Mutex<State>,
    dir: ScratchDir,
}

#[derive(Debug, Default)]
struct State {
    process: Option<Process>,
    intent: Intent,
}

/// What was last asked of the JVM.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Intent {
    #[default]
    Down,
    Running,
    Paused,
}

impl Daemon {
    /// The configuration file, in the folder that the JVM runs in.
    pub(crate) const CONFIG: &str = "./server.conf";

    /// Prepares a folder for `main`, which is a class and its arguments. Starts nothing.
    pub(crate) fn new(
        name: String,
        class_path: &str,
        main: &[&str],
        options: &Options,
    ) -> Result<Self> {
        let dir = match &options.parent {
            Some(parent) => ScratchDir::new_in(parent)?,
            None => ScratchDir::new()?,
        };
        // Netty and RocksDB unpack native libraries, which must go when the folder goes.
        let mut arguments = vec![format!("-Djava.io.tmpdir={}", dir.path().display())];
        arguments.extend(options.flags.iter().cloned());
        arguments.extend(main.iter().map(|&word| word.to_owned()));
        Ok(Self { name, class_path: class_path.into(), arguments, state: Mutex::default(), dir })
    }

    /// Writes the configuration file. Of two values for one key, the later one counts.
    pub(crate) fn configure(&self, properties: &[(String, String)]) -> Result<()> {
        let merged: BTreeMap<_, _> = properties.iter().cloned().collect();
        let text: String = merged
            .iter()
            .map(|(key, value)| format!("{}={}\n", escape(key), escape(value)))
            .collect();
        fs::write(self.dir().join(Self::CONFIG), text).context("write a configuration file")
    }

    /// Starts the JVM, unless it is running.
    pub(crate) fn launch(&self) -> Result<()> {
        if self.is_running() {
            self.resume();
            return Ok(());
        }
        let log = File::options().create(true).append(true).open(self.log_path());
        let log = log.context("open a log")?;
        let mut java = self.command();
        java.stdin(self.dir.lifeline()?);
        java.stdout(log.try_clone().context("share a log")?).stderr(log);
        *self.state.lock() =
            State { process: Some(Process::spawn(java)?), intent: Intent::Running };
        Ok(())
    }

    /// Runs a tool to its end.
    pub(crate) async fn run(self) -> Result<Output> {
        Process::run(self.command(), START_LIMIT).await
    }

    fn command(&self) -> Command {
        let mut java = java::command(&self.class_path);
        java.args(&self.arguments).current_dir(self.dir());
        java
    }

    /// Polls `ready` until it returns `Some`. Fails if one of the JVMs ends, or after
    /// `START_LIMIT`.
    pub(crate) async fn wait_for<F>(daemons: &[&Self], ready: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Option<()>>,
    {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        while ready().await.is_none() {
            if let Some(dead) = daemons.iter().find(|daemon| !daemon.is_running()) {
                return Err(Error::process(format!("{} has ended", dead.name), dead.log()));
            }
            if let [first, ..] = daemons
                && start.elapsed() > START_LIMIT
            {
                let problem = format!("waited {START_LIMIT:?} for {} or its peers", first.name);
                return Err(Error::process(problem, first.log()));
            }
            backoff.pause().await;
        }
        Ok(())
    }

    /// Whether the JVM was launched, and not stopped, killed or paused since.
    pub(crate) fn is_wanted(&self) -> bool {
        self.state.lock().intent == Intent::Running
    }

    /// The JVM's process id, while it is running or paused.
    pub fn pid(&self) -> Option<u32> {
        let mut state = self.state.lock();
        let process = state.process.as_mut()?;
        process.status().is_none().then(|| process.id())
    }

    /// Whether the JVM exists, paused or not.
    pub fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    /// Whether the JVM is frozen by [`pause`](Self::pause).
    pub fn is_paused(&self) -> bool {
        self.state.lock().intent == Intent::Paused
    }

    /// Shuts the server down with SIGTERM, and waits until it is gone. Its data stays.
    pub async fn stop(&self) {
        self.signal(Process::terminate, Intent::Down);
        within("a server shuts down", async {
            let mut backoff = Backoff::default();
            while self.is_running() {
                backoff.pause().await;
            }
        })
        .await;
    }

    /// Crashes the server with SIGKILL. Its data stays.
    pub fn kill(&self) {
        self.signal(Process::kill, Intent::Down);
    }

    /// Freezes the server with SIGSTOP: its connections stay open and nothing answers.
    pub fn pause(&self) {
        self.signal(Process::pause, Intent::Paused);
    }

    /// Lets a paused server go on.
    pub fn resume(&self) {
        self.signal(Process::resume, Intent::Running);
    }

    fn signal(&self, send: fn(&mut Process), intent: Intent) {
        let mut state = self.state.lock();
        if let Some(process) = &mut state.process {
            send(process);
            state.intent = if process.status().is_none() { intent } else { Intent::Down };
        }
    }

    /// The folder with the server's configuration, data and log.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// All that the server has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.dir().join("server.log")
    }

    /// Kills the server and removes these subfolders of its folder.
    pub(crate) fn erase(&self, folders: &[&str]) -> Result<()> {
        self.kill();
        let mut present =
            folders.iter().map(|name| self.dir().join(name)).filter(|dir| dir.exists());
        present.try_for_each(fs::remove_dir_all).context("remove a server's data")
    }
}

/// Java reads properties files as Latin-1, with backslash escapes.
fn escape(text: &str) -> String {
    text.encode_utf16()
        .map(|unit| match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') if byte != b'\\' => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        })
        .collect()
}

/// Turns borrowed settings into owned ones.
pub(crate) fn properties(pairs: &[(&str, &dyn ToString)]) -> Vec<(String, String)> {
    pairs.iter().map(|(key, value)| ((*key).to_owned(), value.to_string())).collect()
}
