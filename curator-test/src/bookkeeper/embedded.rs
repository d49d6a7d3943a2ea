//! Runs the bookie of [`crate::bookie`] on a thread and a port, with settings in BookKeeper's names.

use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use crate::bookie::{Behaviour, BookieServer, Loss, Membership, Queue};
use crate::error::{Context, Error, Result};
use crate::metadata::Metadata;
use crate::port::{Port, until_free};
use crate::server_thread::{ServerThread, Service};
use crate::wait::PATIENCE;

/// How long a request takes in a bounded queue: about as long as on a real bookie.
const EACH: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub(super) struct Embedded {
    thread: ServerThread,
    server: BookieServer,
    /// The settings that take effect at the next start.
    settings: Mutex<(Behaviour, Membership)>,
}

/// One run of the bookie, from a start to its end.
struct Run {
    server: BookieServer,
    membership: Membership,
    /// Gets one message when the bookie is registered, and one if it gives up.
    reports: UnboundedSender<std::result::Result<(), String>>,
}

impl Embedded {
    /// A bookie that tells clients to connect to `advertised`. It is not started.
    pub(super) fn new(metadata: Metadata, advertised: SocketAddr) -> Self {
        let membership = Membership {
            metadata,
            id: advertised.to_string(),
            host: advertised.ip().to_string(),
            port: advertised.port(),
            session_timeout: Duration::from_secs(30),
            collect_every: Duration::from_secs(600),
        };
        let behaviour = Behaviour::default();
        let settings = Mutex::new((behaviour, membership));
        Self { thread: ServerThread::default(), server: BookieServer::new(behaviour), settings }
    }

    pub(super) fn id(&self) -> String {
        self.settings.lock().1.id.clone()
    }

    /// Applies one setting of `bk_server.conf`. Settings that this bookie does not implement are
    /// refused, so that no test relies on them.
    pub(super) fn set(&self, key: &str, value: &str) -> Result<()> {
        let (behaviour, membership) = &mut *self.settings.lock();
        let value = value.trim();
        let invalid = |wanted| Error::Settings(format!("{key} must be {wanted}, not {value:?}"));
        let number = || {
            value.parse().ok().filter(|&n: &u32| n > 0).ok_or_else(|| invalid("a number above 0"))
        };
        let millis = || number().map(|millis| Duration::from_millis(millis.into()));
        let queue = || number().map(|capacity| Some(Queue { capacity, each: EACH }));
        match key {
            "bookieId" => {
                let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-:_".contains(c);
                if ["", ".", "..", "readonly"].contains(&value) || !value.chars().all(is_allowed) {
                    return Err(invalid("a name of letters, digits and `.-:_`"));
                }
                membership.id = value.into();
            }
            "forceReadOnlyBookie" => {
                behaviour.read_only =
                    value.to_lowercase().parse().map_err(|_| invalid("true or false"))?;
            }
            "gcWaitTime" => membership.collect_every = millis()?,
            "zkTimeout" => membership.session_timeout = millis()?,
            "nettyMaxFrameSizeBytes" => behaviour.max_frame = number()? as usize,
            "maxPendingAddRequestsPerThread" => behaviour.adds = queue()?,
            "maxPendingReadRequestsPerThread" => behaviour.reads = queue()?,
            _ => return Err(Error::Settings(format!("only a real bookie has the setting {key}"))),
        }
        Ok(())
    }

    /// Starts the bookie and waits until it is registered. If it is up already, it is only resumed.
    pub(super) async fn start(&self, port: &Port) -> Result<()> {
        if self.thread.is_running() {
            self.thread.resume();
            return Ok(());
        }
        let (behaviour, membership) = self.settings.lock().clone();
        self.server.set_behaviour(behaviour);
        self.server.restart(Loss::default());
        let (reports, mut report) = unbounded_channel();
        let run = || {
            let (server, membership) = (self.server.clone(), membership.clone());
            Run { server, membership, reports: reports.clone() }
        };
        until_free(|| self.thread.launch("bookie", port, run))
            .context(format!("listen on {}", port.address()))?;
        let problem = match timeout(PATIENCE, report.recv()).await {
            Ok(Some(Ok(()))) => return Ok(()),
            Ok(Some(Err(problem))) => problem,
            Ok(None) | Err(_) => format!("it could not register within {PATIENCE:?}"),
        };
        self.thread.kill();
        Err(Error::Settings(format!("the bookie {} does not start: {problem}", membership.id)))
    }

    pub(super) fn wipe(&self) {
        self.thread.kill();
        self.server.wipe();
    }
}

impl AsRef<ServerThread> for Embedded {
    fn as_ref(&self) -> &ServerThread {
        &self.thread
    }
}

impl Service for Run {
    async fn background_work(&self) {
        let problem = self.membership.run(&self.server, || _ = self.reports.send(Ok(()))).await;
        _ = self.reports.send(Err(problem));
        pending().await
    }

    fn serve(&self, stream: TcpStream) -> impl Future<Output = ()> + Send + 'static {
        _ = stream.set_nodelay(true);
        self.server.clone().serve(stream)
    }
}
