//! A ZooKeeper server in memory, on a thread of its own. It follows ZooKeeper 3.9.

mod access;
mod connection;
mod requests;
mod state;
mod tree;
mod watches;
mod words;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::state::State;
pub use self::tree::Tree;
use crate::port::Port;

/// How often sessions, containers and TTL nodes are checked for their end.
const SWEEP: Duration = Duration::from_millis(200);

/// The server's state outlives its thread, as a real server's disk outlives its process.
#[derive(Default)]
pub(crate) struct Embedded {
    state: Arc<Mutex<State>>,
    run: Mutex<Option<Run>>,
}

/// The thread ends, and closes all its sockets, when both senders are dropped.
struct Run {
    pauses: UnboundedSender<Pause>,
    resume: Option<mpsc::Sender<()>>,
    thread: JoinHandle<()>,
}

/// The thread drops `frozen` and blocks until `resume` has no sender.
struct Pause {
    frozen: mpsc::Sender<()>,
    resume: mpsc::Receiver<()>,
}

impl Embedded {
    /// Listens on `port`, unless the server is running. Clients can connect when this returns.
    pub(crate) fn launch(&self, port: &Port) -> io::Result<()> {
        let mut run = self.run.lock();
        if let Some(run) = &mut *run {
            run.resume = None;
            return Ok(());
        }
        let (socket, state) = (port.bind()?, Arc::clone(&self.state));
        let (pauses, paused) = unbounded_channel();
        let (report, listening) = mpsc::channel();
        // The runtime is made and dropped on the thread: the caller's may forbid both.
        let work = move || {
            let outcome = runtime::Builder::new_current_thread().enable_all().build();
            let outcome = outcome.and_then(|runtime| {
                runtime.block_on(async {
                    let listener = socket.listen(1024)?;
                    _ = report.send(Ok(()));
                    serve(listener, &state, paused).await;
                    Ok(())
                })
            });
            _ = report.send(outcome);
        };
        self.state.lock().recover();
        let name = format!("zookeeper-{}", port.number());
        let thread = thread::Builder::new().name(name).spawn(work)?;
        listening.recv().map_err(io::Error::other)??;
        *run = Some(Run { pauses, resume: None, thread });
        Ok(())
    }

    pub(crate) fn is_running(&self) -> bool {
        self.run.lock().is_some()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.run.lock().as_ref().is_some_and(|run| run.resume.is_some())
    }

    pub(crate) fn kill(&self) {
        if let Some(Run { pauses, resume, thread }) = self.run.lock().take() {
            drop((pauses, resume));
            _ = thread.join();
        }
    }

    pub(crate) fn pause(&self) {
        if let Some(run) = self.run.lock().as_mut().filter(|run| run.resume.is_none()) {
            let ((frozen, is_frozen), (release, resume)) = (mpsc::channel(), mpsc::channel());
            _ = run.pauses.send(Pause { frozen, resume });
            _ = is_frozen.recv();
            run.resume = Some(release);
        }
    }

    pub(crate) fn resume(&self) {
        if let Some(run) = &mut *self.run.lock() {
            run.resume = None;
        }
    }

    pub(crate) fn wipe(&self) {
        self.kill();
        *self.state.lock() = State::default();
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.kill();
    }
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").finish_non_exhaustive()
    }
}

async fn serve(
    listener: TcpListener,
    state: &Arc<Mutex<State>>,
    mut pauses: UnboundedReceiver<Pause>,
) {
    let mut sweeps = interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            pause = pauses.recv() => {
                let Some(Pause { frozen, resume }) = pause else { return };
                drop(frozen);
                // Blocking the only thread freezes every connection and timer, as SIGSTOP does.
                _ = resume.recv();
                if pauses.is_closed() {
                    return;
                }
                state.lock().sweep();
            }
            _ = sweeps.tick() => state.lock().sweep(),
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = tokio::spawn(connection::serve(stream, Arc::clone(state))),
                // Out of file descriptors, most likely, until some connection ends.
                Err(_) => sleep(SWEEP).await,
            },
        }
    }
}
