//! The controls that real and embedded servers share.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::Server;
use crate::daemon::Daemon;
use crate::embedded::Embedded;
use crate::error::{Context, OrPanic};
use crate::host::Host;
use crate::wait::PATIENCE;

/// What runs a server.
#[derive(Debug)]
pub(super) enum Engine {
    Jvm(Daemon),
    Embedded(Embedded),
}

impl<'a> Server<'a> {
    fn engine(self) -> &'a Engine {
        &self.member().engine
    }

    pub(super) fn daemon(self) -> Option<&'a Daemon> {
        match self.engine() {
            Engine::Jvm(daemon) => Some(daemon),
            Engine::Embedded(_) => None,
        }
    }

    fn either<T>(self, jvm: fn(&Daemon) -> T, embedded: fn(&Host) -> T) -> T {
        match self.engine() {
            Engine::Jvm(daemon) => jvm(daemon),
            Engine::Embedded(server) => embedded(&server.host),
        }
    }

    /// Starts a server that was stopped or killed, and waits as
    /// [`ZooKeeper::ready`](crate::ZooKeeper::ready) does.
    pub async fn start(self) {
        match self.engine() {
            Engine::Jvm(daemon) => daemon.launch().or_panic(),
            Engine::Embedded(server) => {
                // A child process that is being spawned holds the old listener until it execs.
                let start = Instant::now();
                let launch = || server.launch(&self.member().ports.client);
                while launch().is_err() && start.elapsed() < PATIENCE {
                    thread::sleep(Duration::from_millis(1));
                }
                launch().context(format!("listen on {}", self.address())).or_panic();
            }
        }
        self.ensemble.ready().await;
    }

    /// Kills the server if it runs, and [starts](Self::start) it on the same ports and data.
    pub async fn restart(self) {
        self.kill();
        self.start().await;
    }

    /// Shuts the server down (SIGTERM), and waits until it is gone. Its nodes and sessions stay.
    pub async fn stop(self) {
        match self.engine() {
            Engine::Jvm(daemon) => daemon.stop().await,
            Engine::Embedded(server) => server.host.kill(),
        }
    }

    /// Crashes the server (SIGKILL). Its nodes and sessions stay.
    pub fn kill(self) {
        self.either(Daemon::kill, Host::kill);
    }

    /// Kills the server and erases its nodes and sessions.
    pub fn wipe(self) {
        match self.engine() {
            Engine::Jvm(daemon) => daemon.erase(&["data/version-2"]).or_panic(),
            Engine::Embedded(server) => server.wipe(),
        }
    }

    /// Freezes the server (SIGSTOP): its connections stay open and nothing answers.
    pub fn pause(self) {
        self.either(Daemon::pause, Host::pause);
    }

    /// Lets a paused server go on.
    pub fn resume(self) {
        self.either(Daemon::resume, Host::resume);
    }

    /// Whether the server is up, paused or not.
    pub fn is_running(self) -> bool {
        self.either(Daemon::is_running, Host::is_running)
    }

    /// Whether the server is frozen by [`pause`](Self::pause).
    pub fn is_paused(self) -> bool {
        self.either(Daemon::is_paused, Host::is_paused)
    }

    /// Whether the server was started, and not stopped, killed or paused since.
    pub(super) fn is_wanted(self) -> bool {
        self.either(Daemon::is_wanted, |server| server.is_running() && !server.is_paused())
    }

    /// The JVM's process id, while it is running or paused. An embedded server has none.
    pub fn pid(self) -> Option<u32> {
        self.daemon()?.pid()
    }

    /// All that the JVM has logged, across restarts. An embedded server logs nothing.
    pub fn log(self) -> String {
        self.daemon().map(Daemon::log).unwrap_or_default()
    }

    /// The folder with the JVM's configuration, data and log.
    ///
    /// # Panics
    ///
    /// If the server is embedded.
    pub fn dir(self) -> &'a Path {
        self.daemon().expect("an embedded server has no folder").dir()
    }
}
