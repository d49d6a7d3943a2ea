//! The embedded ZooKeeper server, which keeps everything in memory. It follows ZooKeeper 3.9.
//!
//! `connection` reads requests from a socket. `state` keeps the sessions, and handles one request
//! at a time under a lock. `requests` says what each request does to the `tree` of nodes and to the
//! connection's `watches`. The simulated servers use those last three too.

mod access;
mod connection;
mod four_letter_words;
mod requests;
mod state;
mod tree;
mod watches;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{MissedTickBehavior, interval};

pub(crate) use self::access::SUPER_USER;
use self::state::State;
pub use self::tree::Tree;
#[cfg(feature = "sim")]
pub(crate) use self::{
    access::{Caller, refused},
    connection::MAX_REQUEST,
    requests::{Peer, is_write},
};
use crate::port::Port;
use crate::server_thread::{ServerThread, Service};

/// How often the server looks for sessions, containers and TTL nodes to remove.
const SWEEP: Duration = Duration::from_millis(200);

/// The server's state outlives its thread, as a real server's disk outlives its process.
#[derive(Default)]
pub(crate) struct Embedded {
    state: Arc<Mutex<State>>,
    pub(crate) thread: ServerThread,
}

impl Embedded {
    /// Listens on `port`, unless the server is running. Clients can connect when this returns.
    pub(crate) fn launch(&self, port: &Port) -> io::Result<()> {
        self.thread.launch("zookeeper", port, || {
            self.state.lock().recover();
            Arc::clone(&self.state)
        })
    }

    pub(crate) fn wipe(&self) {
        self.thread.kill();
        *self.state.lock() = State::default();
    }
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").finish_non_exhaustive()
    }
}

impl Service for Arc<Mutex<State>> {
    async fn background_work(&self) {
        let mut sweeps = interval(SWEEP);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            sweeps.tick().await;
            self.lock().sweep();
        }
    }

    fn serve(&self, stream: TcpStream) -> impl Future<Output = ()> + Send + 'static {
        connection::serve(stream, Arc::clone(self))
    }

    fn resumed(&self) {
        self.lock().sweep();
    }
}
