//! The fault proxy. `relay` carries its connections, `frame` decodes their messages, and `rule`
//! picks single messages to act on.

mod frame;
mod relay;
mod rule;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::frame::{Direction, Frame, Op};
use self::relay::Connection;
use self::rule::Rules;
pub use self::rule::{Match, Rule, RuleBuilder};
use crate::error::{Context, OrPanic, Result};
use crate::port::{Port, until_free};
use crate::probe::Credentials;
use crate::wait::Backoff;

/// How a [`Proxy`] splits a connection's bytes into frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Framing {
    /// ZooKeeper's client protocol, decoded as far as operations and paths.
    ZooKeeper,
    /// A four-byte length and an opaque body, as bookies speak.
    LengthPrefixed,
    /// Whatever one read yields, for TLS and for links between servers.
    Raw,
}

/// A loopback TCP proxy that injects faults into a link or into single frames.
///
/// ```no_run
/// use curator_test::{Match, Op, ZooKeeper};
///
/// # async fn test() {
/// let proxy = ZooKeeper::shared().await.proxy();
/// let held = proxy.on(Match::reply(Op::GetChildren).path_contains("/locks")).hold();
/// // Let a client of `proxy.connect_string()` list the locks.
/// held.fired().await;
/// // Change the children while the stale list is on its way.
/// held.release();
/// # }
/// ```
///
/// # How it works
///
/// For each client that connects, the proxy opens one connection to the server. It splits the bytes
/// of both directions into [`Frame`]s, which are single messages as the [`Framing`] defines them.
/// Each frame goes through these steps:
///
/// 1. On arrival it is added to the record that [`frames`](Self::frames) returns, and the oldest
///    [rule](Self::on) that matches it is chosen.
/// 2. It waits in a queue for its direction, until the [`delay`](Self::delay) has passed and the
///    direction is not [silenced](Self::silence).
/// 3. Its rule, if it has one, fires: the frame is passed on, changed, held back or dropped.
///
/// So a frame is recorded even if it is never delivered, and a rule does not fire during a silence.
///
/// Four faults can be set independently of each other:
///
/// - [`refuse`](Self::refuse) closes the port. Open connections go on.
/// - [`cut`](Self::cut) closes the connections that are open at that moment, and drops their
///   queues.
/// - [`silence`](Self::silence) stops the queues, in one direction or both.
/// - [`delay`](Self::delay) slows them down.
///
/// As with TCP, the frames of one direction never overtake each other, and none is lost unless a
/// rule drops it or its connection is cut. When 4 MiB wait in a queue, the proxy stops reading from
/// the sender.
///
/// The proxy runs on a thread of its own, so it keeps working while a test blocks. Dropping it
/// closes all its connections.
#[derive(Debug)]
pub struct Proxy {
    state: Arc<ProxyState>,
    runtime: Handle,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
    port: Port,
}

/// What the [`Proxy`] handle and the tasks on its thread both use.
struct ProxyState {
    framing: Framing,
    links: Mutex<Links>,
    faults: watch::Sender<Faults>,
    rules: Mutex<Rules>,
    record: Mutex<Record>,
}

/// The listening socket, and what the proxy knows about its connections.
struct Links {
    listener: Option<TcpListener>,
    /// Wakes the accepting task when there is a new `listener`.
    acceptor: Waker,
    /// Each new connection rotates this list and goes to the address that is then last.
    targets: VecDeque<SocketAddr>,
    connect_retry_limit: Duration,
    /// Cancelling this closes all open connections. It is then replaced by a new token.
    cut: CancellationToken,
    accepted: usize,
    open: usize,
    session: Option<Credentials>,
}

#[derive(Debug, Default)]
struct Faults {
    /// Indexed by [`Direction`].
    silent: [bool; 2],
    delay: Duration,
}

/// The latest frames, and how much memory they take.
#[derive(Default)]
struct Record {
    frames: VecDeque<Frame>,
    bytes: usize,
}

impl Proxy {
    /// Starts a proxy in front of `target`.
    ///
    /// # Panics
    ///
    /// If the system has no port or thread to spare.
    pub fn start(target: SocketAddr, framing: Framing) -> Self {
        Self::try_start(target, framing).or_panic()
    }

    pub(crate) fn try_start(target: SocketAddr, framing: Framing) -> Result<Self> {
        let port = Port::reserve()?;
        let links = Links {
            listener: None,
            acceptor: Waker::noop().clone(),
            targets: [target].into(),
            connect_retry_limit: Duration::ZERO,
            cut: CancellationToken::new(),
            accepted: 0,
            open: 0,
            session: None,
        };
        let state = Arc::new(ProxyState {
            framing,
            links: Mutex::new(links),
            faults: watch::Sender::default(),
            rules: Mutex::default(),
            record: Mutex::default(),
        });
        let stop = CancellationToken::new();
        let serve = stop.clone().run_until_cancelled_owned(Arc::clone(&state).serve());
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.context("start a proxy's runtime")?;
        let handle = runtime.handle().clone();
        let thread = thread::Builder::new()
            .name(format!("proxy-{}", port.number()))
            .spawn(move || _ = runtime.block_on(serve))
            .context("start a proxy's thread")?;
        let proxy = Self { state, runtime: handle, stop, thread: Some(thread), port };
        proxy.listen().context("listen on a reserved port")?;
        Ok(proxy)
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// [`address`](Self::address) as text.
    pub fn connect_string(&self) -> String {
        self.address().to_string()
    }

    /// Sends new connections to `target`. Those that are open stay where they are.
    pub fn retarget(&self, target: SocketAddr) {
        self.take_turns([target]);
    }

    /// Sends each new connection to the next of `targets`, as a virtual address does.
    ///
    /// # Panics
    ///
    /// If there are none.
    pub fn take_turns(&self, targets: impl IntoIterator<Item = SocketAddr>) {
        let targets: VecDeque<_> = targets.into_iter().collect();
        assert!(!targets.is_empty(), "a proxy needs a target");
        self.state.links.lock().targets = targets;
    }

    /// The target of the latest connection, unless the targets have been changed since.
    pub fn target(&self) -> SocketAddr {
        self.state.links.lock().target()
    }

    /// When the target refuses a connection, keeps trying for up to `limit`. The client would retry
    /// if it were refused itself, but it only sees that the proxy has accepted it.
    pub(crate) fn retry_connects_for(&self, limit: Duration) {
        self.state.links.lock().connect_retry_limit = limit;
    }

    /// Closes every open connection, dropping what was on its way. New ones are still accepted.
    pub fn cut(&self) {
        mem::take(&mut self.state.links.lock().cut).cancel();
    }

    /// Refuses new connections until [`accept`](Self::accept) or [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.state.links.lock().listener = None;
    }

    /// Cuts the open connections and refuses new ones, like a server that is down.
    pub fn sever(&self) {
        self.refuse();
        self.cut();
    }

    /// Accepts new connections again.
    pub fn accept(&self) {
        until_free(|| self.listen()).context(format!("listen on {}", self.address())).or_panic();
    }

    fn listen(&self) -> io::Result<()> {
        let _runtime = self.runtime.enter();
        let mut links = self.state.links.lock();
        if links.listener.is_none() {
            links.listener = Some(self.port.bind()?.listen(1024)?);
            links.acceptor.wake_by_ref();
        }
        Ok(())
    }

    /// Lets nothing through, not even the closing of a connection, until [`heal`](Self::heal).
    ///
    /// As with TCP across a network partition, what was sent meanwhile arrives after `heal`, unless
    /// the connection is [cut](Self::cut) first. New connections are accepted but get no answer. If
    /// the client closes such a connection during the silence, the server never sees it.
    pub fn silence(&self) {
        self.state.faults.send_modify(|faults| faults.silent = [true; 2]);
    }

    /// Like [`silence`](Self::silence), for one direction.
    pub fn silence_only(&self, direction: Direction) {
        self.state.faults.send_modify(|faults| faults.silent[direction as usize] = true);
    }

    /// Ends the silence in one direction. What was held back there arrives.
    pub fn unsilence(&self, direction: Direction) {
        self.state.faults.send_modify(|faults| faults.silent[direction as usize] = false);
    }

    /// Makes every frame take `delay` longer in each direction, keeping their order.
    pub fn delay(&self, delay: Duration) {
        self.state.faults.send_modify(|faults| faults.delay = delay);
    }

    /// Ends silence, delay and refusal. Rules stay armed.
    pub fn heal(&self) {
        self.state.faults.send_replace(Faults::default());
        self.accept();
    }

    /// Begins a rule for the next frame that matches `frames`. If several rules match a frame, only
    /// the oldest acts on it.
    pub fn on(&self, frames: Match) -> RuleBuilder<'_> {
        RuleBuilder { proxy: &self.state, frames, skip: 0, always: false }
    }

    /// How many connections the proxy has accepted in all.
    pub fn accepted(&self) -> usize {
        self.state.links.lock().accepted
    }

    /// How many connections are open.
    pub fn open(&self) -> usize {
        self.state.links.lock().open
    }

    /// The ZooKeeper session of the latest successful handshake.
    pub fn session(&self) -> Option<Credentials> {
        self.state.links.lock().session.clone()
    }

    /// The frames since [`clear_frames`](Self::clear_frames), in the order in which they reached
    /// the proxy, whatever became of them. The latest 32 MiB are kept: about 200,000 small frames.
    pub fn frames(&self) -> Vec<Frame> {
        self.state.record.lock().frames.iter().cloned().collect()
    }

    /// How many of the recorded [`frames`](Self::frames) match.
    pub fn count(&self, frames: Match) -> usize {
        self.frames().iter().filter(|frame| frames.matches(frame)).count()
    }

    /// How many bursts of requests there are among the [`frames`](Self::frames), each ended by a
    /// reply. Pings and watch events do not count.
    ///
    /// A client may send several requests in separate writes without waiting for replies. A fast
    /// reply can then split the burst in two. Set a [`delay`](Self::delay) to prevent that.
    pub fn round_trips(&self) -> usize {
        let mut frames = self.frames();
        frames.retain(|frame| !matches!(frame.op, Op::Ping | Op::WatchEvent));
        frames.dedup_by_key(|frame| frame.direction);
        frames.iter().filter(|frame| frame.direction == Direction::ToServer).count()
    }

    /// Forgets the frames seen so far.
    pub fn clear_frames(&self) {
        *self.state.record.lock() = Record::default();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
        self.stop.cancel();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl ProxyState {
    async fn serve(self: Arc<Self>) {
        loop {
            match std::future::poll_fn(|task| self.poll_accept(task)).await {
                Ok((client, connection)) => _ = tokio::spawn(connection.run(client)),
                // Most likely the process is out of file descriptors for now.
                Err(_) => Backoff::default().pause().await,
            }
        }
    }

    fn poll_accept(
        self: &Arc<Self>,
        task: &mut TaskContext,
    ) -> Poll<io::Result<(TcpStream, Connection)>> {
        // The lock is held from accepting the connection until it has its `cut` token. Otherwise
        // `sever` could run in between and miss it.
        let mut links = self.links.lock();
        links.acceptor.clone_from(task.waker());
        let Some(listener) = &links.listener else { return Poll::Pending };
        let accepted = listener.poll_accept(task);
        accepted.map_ok(|(client, _)| (client, Connection::new(Arc::clone(self), &mut links)))
    }

    async fn until_not_silent(&self, direction: Direction) {
        _ = self.faults.subscribe().wait_for(|faults| !faults.silent[direction as usize]).await;
    }
}

impl fmt::Debug for ProxyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} to {}, {:?}",
            self.framing,
            self.links.lock().target(),
            *self.faults.borrow()
        )
    }
}

impl Links {
    fn target(&self) -> SocketAddr {
        *self.targets.back().expect("a proxy has a target")
    }
}

impl Record {
    const LIMIT: usize = 32 << 20;

    fn push(&mut self, frame: Frame) {
        let weight = |frame: &Frame| size_of::<Frame>() + frame.body.len();
        self.bytes += weight(&frame);
        self.frames.push_back(frame);
        while self.bytes > Self::LIMIT
            && let Some(oldest) = self.frames.pop_front()
        {
            self.bytes -= weight(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_record_keeps_the_latest_frames_within_its_limit() {
        let body = bytes::Bytes::from(vec![0; 1 << 20]);
        let mut record = Record::default();
        for connection in 0..100 {
            record.push(Frame::opaque(Direction::ToServer, connection, body.clone()));
        }
        assert!(record.frames.iter().map(|frame| frame.connection).eq(69..100));
    }
}
