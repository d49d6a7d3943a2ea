//! Starting, ending and freezing a server, real or embedded.

use std::path::Path;

use super::Server;
use crate::daemon::Daemon;
use crate::embedded::Embedded;
use crate::engine::Engine;
use crate::error::{Context, OrPanic};
use crate::port::until_free;
use crate::server_thread::ServerThread;

impl AsRef<ServerThread> for Embedded {
    fn as_ref(&self) -> &ServerThread {
        &self.thread
    }
}

impl<'a> Server<'a> {
    pub(super) fn engine(self) -> &'a Engine<Embedded> {
        &self.member().engine
    }

    /// Starts a server that was stopped or killed, and waits as
    /// [`ZooKeeper::ready`](crate::ZooKeeper::ready) does.
    pub async fn start(self) {
        match self.engine() {
            Engine::Jvm(daemon) => daemon.launch().or_panic(),
            Engine::Embedded(server) => {
                let launched = until_free(|| server.launch(&self.member().ports.client));
                launched.context(format!("listen on {}", self.address())).or_panic();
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
            Engine::Embedded(server) => server.thread.kill(),
        }
    }

    /// Crashes the server (SIGKILL). Its nodes and sessions stay.
    pub fn kill(self) {
        self.engine().either(Daemon::kill, ServerThread::kill);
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
        self.engine().either(Daemon::pause, ServerThread::pause);
    }

    /// Lets a paused server go on.
    pub fn resume(self) {
        self.engine().either(Daemon::resume, ServerThread::resume);
    }

    /// Whether the server is up, paused or not.
    pub fn is_running(self) -> bool {
        self.engine().either(Daemon::is_running, ServerThread::is_running)
    }

    /// Whether the server is frozen by [`pause`](Self::pause).
    pub fn is_paused(self) -> bool {
        self.engine().either(Daemon::is_paused, ServerThread::is_paused)
    }

    /// Whether the server was started, and not stopped, killed or paused since.
    pub(super) fn is_wanted(self) -> bool {
        self.engine().either(Daemon::is_wanted, |server| server.is_running() && !server.is_paused())
    }

    /// The JVM's process id, while it is running or paused. An embedded server has none.
    pub fn pid(self) -> Option<u32> {
        self.engine().daemon()?.pid()
    }

    /// All that the JVM has logged, across restarts. An embedded server logs nothing.
    pub fn log(self) -> String {
        self.engine().daemon().map(Daemon::log).unwrap_or_default()
    }

    /// The folder with the JVM's configuration, data and log.
    ///
    /// # Panics
    ///
    /// If the server is embedded.
    pub fn dir(self) -> &'a Path {
        self.engine().dir()
    }
}
