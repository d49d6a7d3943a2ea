//! The sockets of a simulated process.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Buf;
use curator_client::async_trait;
use curator_client::host::{Stream, simulated};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::clock::start_time;
use super::inbox::Inbox;
use super::net::{End, Packet, ip};
use super::process::ProcessContext;

/// One end of a simulated TCP connection. Its send buffer has no limit.
pub(super) struct Socket {
    owner: Arc<ProcessContext>,
    end: End,
}

impl Socket {
    pub(super) async fn connect(
        owner: Arc<ProcessContext>,
        address: SocketAddr,
    ) -> io::Result<Self> {
        let end = {
            let world = &mut *owner.world.lock();
            let target = world.ensemble.behind(address, &world.net).or(world.net.at(address));
            let target = target.ok_or(ErrorKind::HostUnreachable)?;
            if world.net.machines[target].port.is_some_and(|port| port != address.port()) {
                return Err(ErrorKind::ConnectionRefused.into());
            }
            owner.sockets(world).ok_or(ErrorKind::NetworkDown)?;
            let end = world.net.join(owner.node, target);
            owner.sockets(world).map(|sockets| sockets.open.insert(end, Inbox::default()));
            end
        };
        let socket = Self { owner, end };
        socket.send(Packet::Dial);
        let answer =
            |inbox: &mut Inbox| (inbox.is_accepted || inbox.has_ended).then_some(inbox.is_accepted);
        let is_accepted = poll_fn(|cx| socket.poll_inbox(cx, answer)).await;
        if is_accepted { Ok(socket) } else { Err(ErrorKind::ConnectionRefused.into()) }
    }

    /// Listens on `port`, and waits for the next connection.
    pub(super) async fn accept(owner: Arc<ProcessContext>, port: u16) -> Self {
        let caller = poll_fn(|cx| {
            let world = &mut *owner.world.lock();
            let Some(sockets) = owner.sockets(world) else { return Poll::Pending };
            sockets.listener = Some(cx.waker().clone());
            let caller = sockets.callers.pop_front();
            world.net.machines[owner.node].port = Some(port);
            caller.map_or(Poll::Pending, Poll::Ready)
        });
        Self { end: caller.await, owner }
    }

    fn send(&self, packet: Packet) {
        let world = &mut *self.owner.world.lock();
        if let Some(sockets) = self.owner.sockets(world) {
            sockets.is_busy = true;
            let sent = self.owner.true_time(world);
            world.net.send(self.end, packet, sent);
        }
    }

    /// Stays pending in a process that has been killed.
    fn poll_inbox<T>(
        &self,
        cx: &Context<'_>,
        look: impl FnOnce(&mut Inbox) -> Option<T>,
    ) -> Poll<T> {
        let world = &mut *self.owner.world.lock();
        let inbox = self.owner.sockets(world).and_then(|it| it.open.get_mut(&self.end));
        let Some(inbox) = inbox else { return Poll::Pending };
        let found = look(inbox);
        if found.is_none() {
            inbox.reader = Some(cx.waker().clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_inbox(cx, |inbox| {
            let is_ready = !inbox.data.is_empty() || inbox.has_ended;
            while let Some(bytes) = inbox.data.front_mut()
                && buffer.remaining() > 0
            {
                let count = bytes.len().min(buffer.remaining());
                buffer.put_slice(&bytes[..count]);
                bytes.advance(count);
                inbox.data.pop_front_if(|bytes| bytes.is_empty());
            }
            is_ready.then_some(Ok(()))
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut bytes = Vec::with_capacity(slices.iter().map(|slice| slice.len()).sum());
        slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
        // Now and then a write is split, so that a fault can fall inside a message.
        if bytes.len() > 1 && fastrand::u8(..16) == 0 {
            bytes.truncate(fastrand::usize(1..bytes.len()));
        }
        let count = bytes.len();
        if count > 0 {
            self.send(Packet::Data(bytes.into()));
        }
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(Packet::Closed);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let world = &mut *self.owner.world.lock();
        if self.owner.sockets(world).and_then(|it| it.open.remove(&self.end)).is_some() {
            let closed = self.owner.true_time(world);
            world.net.close(self.end, closed);
        }
    }
}

#[async_trait]
impl simulated::Machine for ProcessContext {
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let world = self.world.lock();
        let named = world.net.named(host).map(ip).or(world.ensemble.resolve(host));
        let unknown = || io::Error::other(format!("the simulation has no machine called {host}"));
        Ok(vec![(named.or(host.parse().ok()).ok_or_else(unknown)?, port).into()])
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        let owner = self.me.upgrade().expect("the caller holds the machine");
        Ok(Box::new(Socket::connect(owner, address).await?))
    }

    fn now(&self) -> SystemTime {
        start_time() + self.uptime()
    }

    fn uptime(&self) -> Duration {
        let clock = self.clock();
        clock.born + clock.slept + self.started.elapsed()
    }
}
