//! The task that owns one connection to one bookie, and makes a new one when it is next needed.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use super::dial::{Dialer, Stream};
use super::health::{Health, Latency};
use super::outbox::Outbox;
use super::unanswered::{Open, Unanswered};
use super::{Answer, Correlation, Lane, Reply, ReplyTo, Request, Tag, v2, v3};
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, LedgerId};

const READ_SIZE: usize = 64 << 10;
/// Deadlines are checked so many times per request timeout, and only while requests are open.
const SWEEPS: u32 = 16;
/// After a pause of this process, timers can fire before the runtime has seen what has arrived.
const SECOND_LOOK: Duration = Duration::from_millis(10);

pub(super) struct Outgoing {
    pub(super) ledger: LedgerId,
    pub(super) request: Request,
    pub(super) reply_to: ReplyTo,
    pub(super) at: Instant,
}

/// What stays the same from one connection of a lane to the next.
pub(super) struct Link {
    pub(super) bookie: BookieId,
    pub(super) lane: Lane,
    pub(super) dialer: Arc<Dialer>,
    pub(super) settings: Settings,
    pub(super) health: Arc<Health>,
    pub(super) latency: Arc<Latency>,
}

impl Link {
    /// Serves requests until their senders are gone. Each gets exactly one reply.
    pub(super) async fn run(self, mut requests: mpsc::UnboundedReceiver<Outgoing>) {
        let mut attempts = 0;
        while let Some(first) = requests.recv().await {
            attempts += 1;
            let dial = self.dialer.dial(&self.bookie);
            let dialed = tokio::time::timeout(self.settings.request_timeout, dial).await;
            let error = match dialed.unwrap_or(Err(BookieError::Timeout)) {
                Ok(stream) => {
                    metrics::counter!("ledger_bookie_connections_total").increment(1);
                    let mut connection = Connection::new(&self, attempts, stream);
                    connection.enqueue(first);
                    let mut sweep = pin!(tokio::time::sleep(Duration::ZERO));
                    let ended = poll_fn(|cx| connection.poll(&mut requests, sweep.as_mut(), cx));
                    let Err(error) = ended.await else { return };
                    // Closing a connection that nobody uses says nothing against the bookie.
                    if !connection.open.is_empty() {
                        self.note(&error);
                    }
                    for open in connection.open.take_all(|_| true) {
                        self.reply(&open.reply_to, open.tag, Err(error.clone()));
                    }
                    error
                }
                Err(error) => {
                    self.note(&error);
                    let mut waiting = vec![first];
                    waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
                    for outgoing in waiting {
                        self.reply(&outgoing.reply_to, outgoing.request.tag(), Err(error.clone()));
                    }
                    error
                }
            };
            tracing::debug!(bookie = %self.bookie, lane = ?self.lane, %error, "no connection");
        }
    }

    fn note(&self, error: &BookieError) {
        // Bookies before 4.17 hang up on a batch read, and are none the worse for it.
        if !(self.lane == Lane::Batches && matches!(error, BookieError::Disconnected(_))) {
            self.health.record(error, Instant::now());
        }
    }

    fn reply(&self, reply_to: &ReplyTo, tag: Tag, result: Result<Answer, BookieError>) {
        // The operation may have been dropped, or have ended without this reply.
        let _ = reply_to.send(Reply { bookie: self.bookie.clone(), tag, result });
    }
}

struct Connection<'a> {
    link: &'a Link,
    number: u64,
    made: std::time::Instant,
    stream: Stream,
    outbox: Outbox,
    inbox: BytesMut,
    open: Unanswered,
    next_id: u64,
    last_heard: Option<Instant>,
    /// When the last sweep found requests overdue. The next fails those that are still open.
    overdue_at: Option<Instant>,
    batch: Vec<Outgoing>,
}

impl<'a> Connection<'a> {
    fn new(link: &'a Link, number: u64, stream: Stream) -> Self {
        Self {
            link,
            number,
            made: Instant::now().into_std(),
            stream,
            outbox: Outbox::default(),
            inbox: BytesMut::new(),
            open: Unanswered::default(),
            next_id: 0,
            last_heard: None,
            overdue_at: None,
            batch: Vec::new(),
        }
    }

    /// Ends with `Ok` when no more requests can come, and with an error when the connection does.
    fn poll(
        &mut self,
        requests: &mut mpsc::UnboundedReceiver<Outgoing>,
        mut sweep: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BookieError>> {
        // Reading comes first: replies that have arrived count even if this process was paused
        // past their deadlines, and a connection that is already closed takes no new requests.
        while self.poll_read(cx)?.is_ready() {}
        let mut batch = std::mem::take(&mut self.batch);
        while let Poll::Ready(count) = requests.poll_recv_many(cx, &mut batch, 1024) {
            if count == 0 {
                return Poll::Ready(Ok(()));
            }
            batch.drain(..).for_each(|outgoing| self.enqueue(outgoing));
        }
        self.batch = batch;
        let _ = self.outbox.poll_write(self.stream.as_mut(), cx).map_err(disconnected)?;
        while !self.open.is_empty() && sweep.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            match self.overdue_at.take() {
                Some(then) => self.expire(then)?,
                None => {
                    self.overdue_at = self.open.iter().any(|it| it.deadline <= now).then_some(now)
                }
            }
            let period = self.link.settings.request_timeout / SWEEPS;
            sweep.as_mut().reset(now + self.overdue_at.map_or(period, |_| SECOND_LOOK));
        }
        Poll::Pending
    }

    fn enqueue(&mut self, Outgoing { ledger, request, reply_to, at }: Outgoing) {
        self.next_id += 1;
        let tag = request.tag();
        if tag == Tag::Connect {
            return self.link.reply(&reply_to, tag, Ok(Answer::default()));
        }
        tracing::trace!(bookie = %self.link.bookie, %ledger, ?tag, "request");
        let correlation = match (self.link.lane, tag) {
            (Lane::Adds, Tag::Add(entry)) => Correlation::Add { ledger: ledger.wire(), entry },
            _ => Correlation::Id(self.next_id),
        };
        let mut deadline = at + self.link.settings.request_timeout;
        if let Request::Poll { wait: Some(wait), .. } = request {
            deadline += wait;
        }
        request.encode(self.next_id, ledger, &mut self.outbox);
        self.open.insert(Open {
            correlation,
            reply_to,
            tag,
            at,
            deadline,
            end: self.outbox.framed(),
        });
    }

    /// Reads once, and delivers the frames that are complete.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BookieError>> {
        if self.inbox.capacity() - self.inbox.len() < READ_SIZE / 16 {
            self.inbox.reserve(READ_SIZE);
        }
        let read = tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.inbox);
        if ready!(read).map_err(disconnected)? == 0 {
            return Poll::Ready(Err(disconnected("closed by the bookie")));
        }
        let now = Instant::now();
        self.last_heard = Some(now);
        while let Ok(len) = (&self.inbox[..]).try_get_u32() {
            let (len, limit) = (len as usize, self.link.settings.max_frame_size);
            if len > limit + Settings::FRAME_OVERHEAD {
                let excess = format!("a reply of {len} bytes exceeds the frame limit of {limit}");
                return Poll::Ready(Err(disconnected(excess)));
            }
            if self.inbox.len() < 4 + len {
                self.inbox.reserve(4 + len - self.inbox.len() + READ_SIZE / 16);
                break;
            }
            self.inbox.advance(4);
            let frame = self.inbox.split_to(len).freeze();
            let decoded = match self.link.lane {
                Lane::Adds | Lane::Batches => v2::decode(frame),
                Lane::General => v3::decode(frame),
            };
            let (correlation, result) = decoded.map_err(disconnected)?;
            self.deliver(correlation, result, now);
        }
        Poll::Ready(Ok(()))
    }

    fn deliver(&mut self, to: Correlation, result: Result<Answer, BookieError>, now: Instant) {
        // Two adds of one entry carry the same bytes, so either reply suits either. A reply to a
        // request that has timed out finds nothing.
        let Some(open) = self.open.take(to) else { return };
        match (&result, open.tag) {
            (Err(error), _) => self.link.health.record(error, now),
            (Ok(_), Tag::Read(_) | Tag::Batch(_)) => self.link.latency.record(now - open.at),
            (Ok(_), _) => {}
        }
        let result = result.map(|answer| Answer {
            connection: self.number,
            connected_at: Some(self.made),
            ..answer
        });
        self.link.reply(&open.reply_to, open.tag, result);
    }

    /// Fails the requests that are overdue, and the whole connection if it seems dead.
    fn expire(&mut self, now: Instant) -> Result<(), BookieError> {
        // A bookie that has moved or lost power sends no reset, so silence must end the
        // connection. So must a frame that is still unwritten, or its payload would be kept
        // here after its sender has stopped counting it.
        let is_stuck = |open: &Open| {
            self.last_heard.is_none_or(|heard| heard < open.at) || self.outbox.written() < open.end
        };
        if self.open.iter().any(|open| open.deadline <= now && is_stuck(open)) {
            return Err(BookieError::Timeout);
        }
        for open in self.open.take_all(|open| open.deadline <= now) {
            self.link.health.record(&BookieError::Timeout, now);
            self.link.reply(&open.reply_to, open.tag, Err(BookieError::Timeout));
        }
        Ok(())
    }
}

fn disconnected(reason: impl ToString) -> BookieError {
    BookieError::Disconnected(reason.to_string().into())
}
