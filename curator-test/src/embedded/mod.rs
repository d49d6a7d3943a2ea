//! A ZooKeeper server in memory, on a thread of its own. It follows ZooKeeper 3.9.

mod access;
mod connection;
mod requests;
mod state;
mod tree;
mod watches;
mod words;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{MissedTickBehavior, interval};

use self::state::State;
pub use self::tree::Tree;
#[cfg(feature = "sim")]
pub(crate) use self::{
    access::Caller,
    connection::MAX_REQUEST,
    requests::{Peer, is_write},
    tree::refused,
};
use crate::host::{Host, Service};
use crate::port::Port;

/// How often sessions, containers and TTL nodes are checked for their end.
const SWEEP: Duration = Duration::from_millis(200);

/// The server's state outlives its thread, as a real server's disk outlives its process.
#[derive(Default)]
pub(crate) struct Embedded {
    state: Arc<Mutex<State>>,
    pub(crate) host: Host,
}

impl Embedded {
    /// Listens on `port`, unless the server is running. Clients can connect when this returns.
    pub(crate) fn launch(&self, port: &Port) -> io::Result<()> {
        self.host.launch("zookeeper", port, || {
            self.state.lock().recover();
            Arc::clone(&self.state)
        })
    }

    pub(crate) fn wipe(&self) {
        self.host.kill();
        *self.state.lock() = State::default();
    }
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").finish_non_exhaustive()
    }
}

impl Service for Arc<Mutex<State>> {
    async fn chores(&self) {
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
