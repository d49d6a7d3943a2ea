//! The thread that an embedded server runs on, which can be killed and frozen like a process.

use std::pin::pin;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use crate::port::Port;

/// What a [`ServerThread`] runs.
pub(crate) trait Service: Send + 'static {
    /// What the server does apart from serving connections. It must never end.
    fn background_work(&self) -> impl Future<Output = ()>;

    fn serve(&self, stream: TcpStream) -> impl Future<Output = ()> + Send + 'static;

    /// Called at the end of a pause, before anything else runs.
    fn resumed(&self) {}
}

/// One thread with a runtime of its own, on which a [`Service`] and all its connections run.
///
/// It is down (no `Run`), running, or paused (the `Run` has `resume`). To pause, the thread blocks,
/// which stops all its connections and timers. To be killed, it returns and drops its runtime,
/// which closes all its sockets. Both are in force when the method returns.
#[derive(Default)]
pub(crate) struct ServerThread(Mutex<Option<Run>>);

/// The thread ends, and closes all its sockets, when both senders are dropped.
struct Run {
    pauses: UnboundedSender<Pause>,
    resume: Option<mpsc::Sender<()>>,
    thread: JoinHandle<()>,
}

/// Asks the thread to pause. It confirms by dropping `frozen`, and then blocks until the sender of
/// `resume` is dropped.
struct Pause {
    frozen: mpsc::Sender<()>,
    resume: mpsc::Receiver<()>,
}

impl ServerThread {
    /// Runs a new service on `port`. If one is up already, it is only resumed. Clients can connect
    /// when this returns.
    pub(crate) fn launch<S: Service>(
        &self,
        name: &str,
        port: &Port,
        service: impl FnOnce() -> S,
    ) -> io::Result<()> {
        let mut run = self.0.lock();
        if let Some(run) = &mut *run {
            run.resume = None;
            return Ok(());
        }
        let (socket, service) = (port.bind()?, service());
        let (pauses, paused) = unbounded_channel();
        let (report, listening) = mpsc::channel();
        // The runtime is made and dropped on the new thread, because tokio panics if a runtime is
        // run or dropped inside another.
        let work = move || {
            let outcome = runtime::Builder::new_current_thread().enable_all().build();
            let outcome = outcome.and_then(|runtime| {
                runtime.block_on(async {
                    let listener = socket.listen(1024)?;
                    _ = report.send(Ok(()));
                    serve(listener, service, paused).await;
                    Ok(())
                })
            });
            _ = report.send(outcome);
        };
        let thread =
            thread::Builder::new().name(format!("{name}-{}", port.number())).spawn(work)?;
        listening.recv().map_err(io::Error::other)??;
        *run = Some(Run { pauses, resume: None, thread });
        Ok(())
    }

    pub(crate) fn is_running(&self) -> bool {
        self.0.lock().is_some()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|run| run.resume.is_some())
    }

    pub(crate) fn kill(&self) {
        if let Some(Run { pauses, resume, thread }) = self.0.lock().take() {
            drop((pauses, resume));
            _ = thread.join();
        }
    }

    pub(crate) fn pause(&self) {
        if let Some(run) = self.0.lock().as_mut().filter(|run| run.resume.is_none()) {
            let ((frozen, is_frozen), (release, resume)) = (mpsc::channel(), mpsc::channel());
            _ = run.pauses.send(Pause { frozen, resume });
            _ = is_frozen.recv();
            run.resume = Some(release);
        }
    }

    pub(crate) fn resume(&self) {
        if let Some(run) = &mut *self.0.lock() {
            run.resume = None;
        }
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        self.kill();
    }
}

impl fmt::Debug for ServerThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerThread").finish_non_exhaustive()
    }
}

async fn serve(listener: TcpListener, service: impl Service, mut pauses: UnboundedReceiver<Pause>) {
    let mut background_work = pin!(service.background_work());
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
                service.resumed();
            }
            () = &mut background_work => unreachable!("the background work never ends"),
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = tokio::spawn(service.serve(stream)),
                // Most likely the process is out of file descriptors until some connection ends.
                Err(_) => sleep(Duration::from_millis(200)).await,
            },
        }
    }
}
