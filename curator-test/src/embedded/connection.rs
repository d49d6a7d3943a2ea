//! Reads and writes one connection. [`State`] decides the replies.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use curator_client::protocol::{Frame, Framer, Hello, Incoming};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;
use tokio_util::codec::Decoder;

use super::state::{LinkId, MAX_TIMEOUT, State};

/// ZooKeeper's default `jute.maxbuffer`. The server closes the connection of a larger request.
pub(crate) const MAX_REQUEST: usize = 0xf_ffff;

/// How long a client has to take the last reply before its connection is reset.
const LINGER: Duration = Duration::from_secs(2);

struct Connection {
    stream: TcpStream,
    input: BytesMut,
    framer: Framer,
}

/// Serves a connection until either side ends it. If the client breaks the protocol, the connection
/// is closed without a reply.
pub(super) async fn serve(stream: TcpStream, state: Arc<Mutex<State>>) {
    let mut connection =
        Connection { stream, input: BytesMut::new(), framer: Framer::new(MAX_REQUEST) };
    if connection.converse(&state).await.is_ok() && connection.stream.shutdown().await.is_ok() {
        _ = timeout(LINGER, tokio::io::copy(&mut connection.stream, &mut tokio::io::sink())).await;
    }
}

impl Connection {
    async fn converse(&mut self, state: &Mutex<State>) -> io::Result<()> {
        self.stream.set_nodelay(true)?;
        let mut start = [0; 4];
        timeout(MAX_TIMEOUT, self.stream.read_exact(&mut start)).await??;
        if start.iter().all(u8::is_ascii_lowercase) {
            let answer = state.lock().answer(&String::from_utf8_lossy(&start));
            return self.write(answer.as_bytes()).await;
        }
        self.input.extend_from_slice(&start);
        let hello = Hello::read(timeout(MAX_TIMEOUT, self.read()).await??)?;
        let (outbox, mut messages) = unbounded_channel();
        let link = state.lock().greet(&hello, self.stream.peer_addr()?.ip(), outbox);
        let outcome = self.relay(state, link, &mut messages).await;
        link.inspect(|&link| state.lock().disconnect(link));
        outcome
    }

    /// Sends replies and events, and reads requests only when there is nothing to send. If a client
    /// stops reading, the server therefore stops hearing from it and its session expires. That
    /// bounds the queue of messages.
    async fn relay(
        &mut self,
        state: &Mutex<State>,
        link: Option<LinkId>,
        messages: &mut UnboundedReceiver<BytesMut>,
    ) -> io::Result<()> {
        loop {
            tokio::select! {
                biased;
                message = messages.recv() => match message {
                    Some(message) => self.write(&message).await?,
                    None => return Ok(()),
                },
                body = self.read() => if let Some(link) = link {
                    let incoming = Incoming::read(body?)?;
                    state.lock().handle(link, &incoming);
                },
            }
        }
    }

    async fn read(&mut self) -> io::Result<Bytes> {
        loop {
            match self.framer.decode(&mut self.input)? {
                Some(Frame { body, oversized: None }) => return Ok(body),
                Some(_) => return Err(io::ErrorKind::InvalidData.into()),
                None => self.input.reserve(8 << 10),
            }
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(MAX_TIMEOUT, self.stream.write_all(bytes)).await?
    }
}
