//! Carries one connection through the proxy.
//!
//! Each direction has a reader, which records frames and matches them against the rules as they
//! arrive, and a writer, which applies delay, silence and the rules' actions in order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::WriteHalf;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::frame::{Direction, Frame, Op};
use super::rule::{Action, Effect};
use super::{Framing, Links, ProxyState};
use crate::jute::{put_bytes, read_frame};
use crate::probe::Credentials;
use crate::wait::Backoff;

/// The bytes that may wait in one direction before the sender is made to wait, as a socket would.
const WINDOW: u32 = 4 << 20;

pub(super) struct Connection {
    proxy: Arc<ProxyState>,
    number: usize,
    cut: CancellationToken,
    /// Requests that await a reply, each with the rule that is to act on that reply. The server
    /// answers every request, so this is no longer than the client's own queue.
    pending: Mutex<VecDeque<(Frame, Option<Effect>)>>,
}

struct Queued<'a> {
    arrived: Instant,
    frame: Frame,
    effect: Option<Effect>,
    _room: SemaphorePermit<'a>,
}

impl Connection {
    pub(super) fn new(proxy: Arc<ProxyState>, links: &mut Links) -> Self {
        let (number, cut) = (links.accepted, links.cut.child_token());
        links.accepted += 1;
        links.open += 1;
        Self { proxy, number, cut, pending: Mutex::default() }
    }

    pub(super) async fn run(self, client: TcpStream) {
        tokio::select! {
            biased;
            () = self.cut.cancelled() => {}
            _ = self.relay(client) => {}
        }
    }

    async fn relay(&self, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        // A real partition would not have let this connection through, so the server is not called
        // until the silence ends. If the client gives up before that, the server must never see its
        // bytes: an old handshake would take the session from the client's newer connection.
        let mut early = Vec::new();
        let mut first_bytes = (&mut client).take(WINDOW.into());
        tokio::select! {
            biased;
            () = self.proxy.until_not_silent(Direction::ToServer) => {}
            gave_up = first_bytes.read_to_end(&mut early) => {
                gave_up?;
                if early.len() < WINDOW as usize {
                    return Ok(());
                }
                self.proxy.until_not_silent(Direction::ToServer).await;
            }
        }
        let Ok(mut server) = self.connect().await else {
            self.proxy.until_not_silent(Direction::ToClient).await;
            return Ok(());
        };
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let from_client = BufReader::new(early.as_slice().chain(from_client));
        tokio::join!(
            self.pump(Direction::ToServer, from_client, to_server),
            self.pump(Direction::ToClient, BufReader::new(from_server), to_client),
        );
        Ok(())
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        loop {
            let (target, limit) = {
                let mut links = self.proxy.links.lock();
                links.targets.rotate_left(1);
                (links.target(), links.connect_retry_limit)
            };
            match TcpStream::connect(target).await {
                Err(_) if start.elapsed() < limit => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }

    async fn pump(
        &self,
        direction: Direction,
        mut from: impl AsyncBufRead + Unpin,
        mut to: WriteHalf<'_>,
    ) {
        let window = &Semaphore::new(WINDOW as usize);
        // Each queued frame holds permits of `window`, which bounds the queue.
        let (sender, mut queue) = mpsc::unbounded_channel();
        let read = async move {
            let mut first = true;
            while let Ok(body) = self.read(&mut from).await {
                let arrived = Instant::now();
                let weight = u32::try_from(body.len() + size_of::<Queued>()).unwrap_or(WINDOW);
                let (frame, effect) = self.inspect(direction, body, std::mem::take(&mut first));
                let Ok(_room) = window.acquire_many(weight.min(WINDOW)).await else { return };
                _ = sender.send(Queued { arrived, frame, effect, _room });
            }
        };
        let write = async {
            while let Some(queued) = queue.recv().await {
                let delay = self.proxy.faults.borrow().delay;
                if !delay.is_zero() {
                    sleep_until(queued.arrived + delay).await;
                }
                self.proxy.until_not_silent(direction).await;
                if let Some(bytes) = self.apply(&queued).await {
                    self.proxy.until_not_silent(direction).await;
                    // If the receiver has closed its socket, the reader of the other direction
                    // notices that and passes the close on.
                    _ = to.write_all(&bytes).await;
                }
            }
            self.proxy.until_not_silent(direction).await;
            _ = to.shutdown().await;
        };
        tokio::join!(read, write);
    }

    async fn read(&self, from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Bytes> {
        if self.proxy.framing != Framing::Raw {
            return read_frame(from).await.map(Bytes::from);
        }
        let chunk = Bytes::copy_from_slice(from.fill_buf().await?);
        from.consume(chunk.len());
        if chunk.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(chunk) }
    }

    /// Decodes and records a frame, and finds what is to be done to it.
    fn inspect(&self, direction: Direction, body: Bytes, first: bool) -> (Frame, Option<Effect>) {
        let mut frame = Frame::opaque(direction, self.number, body);
        let zookeeper = self.proxy.framing == Framing::ZooKeeper;
        match direction {
            _ if !zookeeper => {}
            _ if first => frame.op = Op::Connect,
            Direction::ToServer => frame.decode_request(),
            Direction::ToClient => frame.decode_reply(),
        }

        let mut pending = self.pending.lock();
        let effect = if direction == Direction::ToServer {
            let mut effect = self.proxy.rules.lock().claim(&frame);
            let for_reply = effect.take_if(|effect| matches!(effect.action, Action::LoseReply));
            if zookeeper || for_reply.is_some() {
                pending.push_back((Frame { body: Bytes::new(), ..frame.clone() }, for_reply));
            }
            effect
        } else {
            if frame.op == Op::Connect
                && let Some(session) = Credentials::granted(&frame.body)
            {
                self.proxy.links.lock().session = Some(session);
            }
            let index = pending.iter().position(|(request, _)| request.xid == frame.xid);
            let planned =
                index.and_then(|index| pending.remove(index)).and_then(|(request, effect)| {
                    (frame.op, frame.opcode, frame.paths) =
                        (request.op, request.opcode, request.paths);
                    effect
                });
            planned.or_else(|| self.proxy.rules.lock().claim(&frame))
        };
        self.proxy.record.lock().push(frame.clone());
        (frame, effect)
    }

    /// Carries out a frame's rule, and returns the bytes to send on.
    async fn apply(&self, Queued { frame, effect, .. }: &Queued<'_>) -> Option<Bytes> {
        let Some(effect) = effect else { return Some(self.encode(&frame.body)) };
        effect.report(frame);
        match &effect.action {
            Action::Pass => {}
            Action::Hold => effect.released.cancelled().await,
            Action::Discard => return None,
            Action::Cut | Action::LoseReply => {
                self.cut.cancel();
                // Nothing queued behind this frame may slip out before the task ends.
                return std::future::pending().await;
            }
            Action::Rewrite(edit) => {
                let mut body = frame.body.to_vec();
                edit.lock()(&mut body);
                return Some(self.encode(&body.into()));
            }
            Action::ReplaceRaw(bytes) => return Some(bytes.clone()),
        }
        Some(self.encode(&frame.body))
    }

    fn encode(&self, body: &Bytes) -> Bytes {
        if self.proxy.framing == Framing::Raw {
            return body.clone();
        }
        let mut framed = Vec::with_capacity(4 + body.len());
        put_bytes(&mut framed, body);
        framed.into()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.proxy.links.lock().open -= 1;
    }
}
