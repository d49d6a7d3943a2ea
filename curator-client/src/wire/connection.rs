//! Moves bytes between a socket and its [`Pipeline`], and sets the timer.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use tokio::io::AsyncWrite;
use tokio::time::{Instant, Sleep};
use tokio_util::codec::{Decoder, FramedParts};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::handshake::{Channel, Stream, hung_up};
use super::pipeline::{Break, Pipeline};
use crate::clock::Moment;
use crate::link::Link;
use crate::protocol::frame::Framer;

/// How many bytes of requests are collected for one write to the socket. A collected request counts
/// as sent, and can no longer be cancelled.
const WRITE_BATCH_BYTES: usize = 64 << 10;

/// The least free space in the buffer for each read from the socket.
const MIN_READ_BYTES: usize = 16 << 10;

/// Before a silent server is given up, the runtime gets this long to notice a reply that arrived
/// while this process was paused.
const SECOND_LOOK: Duration = Duration::from_millis(10);

/// One socket, with the [`Pipeline`] that decides what is sent on it.
///
/// Each [`turn`](Self::turn) reads replies, takes requests from the session's outbox, adds any
/// keep-alive request that is due, and writes. One timer wakes the task when the next keep-alive is
/// due.
pub(super) struct Connection<'a> {
    link: &'a Link,
    pub(super) pipeline: Pipeline<'a>,
    socket: FramedParts<Box<dyn Stream>, Framer>,
    needs_flush: bool,
    is_closing: bool,
    timer: Pin<Box<Sleep>>,
    timer_due: Moment,
    /// Runs for [`SECOND_LOOK`] once the server seems silent. tokio polls its sockets before it
    /// fires a timer, so by then we have seen any reply that was waiting.
    second_look: Option<Pin<Box<Sleep>>>,
}

impl<'a> Connection<'a> {
    pub(super) fn new(link: &'a Link, pipeline: Pipeline<'a>, channel: Channel) -> Self {
        Self {
            link,
            pipeline,
            socket: channel.0.into_parts(),
            needs_flush: false,
            is_closing: false,
            timer: Box::pin(tokio::time::sleep_until(Instant::now())),
            timer_due: Moment::now(),
            second_look: None,
        }
    }

    /// Serves the link until the connection is over.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Break> {
        self.link.lease().wake_when_held(cx.waker());
        loop {
            match self.turn(cx) {
                Ok(true) => {}
                Ok(false) => return Poll::Pending,
                Err(broken) => return Poll::Ready(broken),
            }
        }
    }

    /// Reads, and then writes once, so that neither starves the other or the heartbeat.
    ///
    /// It returns whether another turn may find more to do. If not, the task is registered with
    /// everything that can bring new work: the socket, the outbox and the timer.
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<bool, Break> {
        let has_looked = self.second_look.as_mut().map(|look| look.as_mut().poll(cx).is_ready());
        // The second read usually finds nothing, and so registers the task without another turn.
        let may_read_more = self.read(cx)? && self.read(cx)?;
        let is_held_up = self.gather(cx);
        let Some(due) = self.pipeline.keep_alive() else {
            if has_looked == Some(true) {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the server is silent").into());
            }
            self.second_look.get_or_insert_with(|| Box::pin(tokio::time::sleep(SECOND_LOOK)));
            return Ok(has_looked.is_none());
        };
        self.second_look = None;
        let may_write_more = self.write(cx)? && (is_held_up || !self.pipeline.out.is_empty());
        Ok(may_read_more || may_write_more || self.poll_timer(cx, due).is_ready())
    }

    /// Reads from the socket once, and says whether anything came.
    fn read(&mut self, cx: &mut Context<'_>) -> Result<bool, Break> {
        let FramedParts { io, codec, read_buf, .. } = &mut self.socket;
        read_buf.reserve(MIN_READ_BYTES);
        match poll_read_buf(Pin::new(io), cx, read_buf)? {
            Poll::Pending => return Ok(false),
            Poll::Ready(0) => return Err(hung_up().into()),
            Poll::Ready(_) => {}
        }
        let now = Moment::now();
        self.pipeline.heartbeats.last_received = now;
        while let Some(frame) = codec.decode(read_buf)? {
            self.pipeline.receive(frame, now)?;
        }
        Ok(true)
    }

    /// Moves work from the outbox into the pipeline. It returns true if it stopped because of unwritten
    /// bytes, so that it must be called again after the next write.
    fn gather(&mut self, cx: &mut Context<'_>) -> bool {
        let pipeline = &mut self.pipeline;
        if !pipeline.out.is_empty() {
            return true;
        }
        let now = Moment::now();
        while !self.is_closing && pipeline.out.len() < WRITE_BATCH_BYTES && pipeline.has_room(now) {
            match self.link.poll_work(cx) {
                Poll::Ready(Some(work)) => pipeline.start(work, now),
                Poll::Ready(None) => {
                    self.is_closing = true;
                    pipeline.close_session(now);
                }
                Poll::Pending => break,
            }
        }
        pipeline.out.len() >= WRITE_BATCH_BYTES
    }

    /// Writes to the socket once, and says whether it took anything.
    fn write(&mut self, cx: &mut Context<'_>) -> Result<bool, Break> {
        let mut socket = Pin::new(&mut self.socket.io);
        let out = &mut self.pipeline.out;
        let written = match out.has_remaining() {
            true => poll_write_buf(socket.as_mut(), cx, out)?,
            false => Poll::Pending,
        };
        if written == Poll::Ready(0) {
            return Err(hung_up().into());
        }
        self.needs_flush |= written.is_ready();
        if self.needs_flush && out.is_empty() {
            self.needs_flush = socket.poll_flush(cx)?.is_pending();
        }
        Ok(written.is_ready())
    }

    /// Sets the timer to fire by `due`. Most turns only move `due` later. The timer is then left to
    /// fire early, which is cheaper than moving it each time.
    fn poll_timer(&mut self, cx: &mut Context<'_>, due: Moment) -> Poll<()> {
        if due < self.timer_due || self.timer.is_elapsed() {
            self.timer_due = due;
            self.timer.as_mut().reset(Instant::now() + due.since(Moment::now()));
        }
        self.timer.as_mut().poll(cx)
    }
}
