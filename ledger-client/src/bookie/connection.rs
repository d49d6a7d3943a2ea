//! The task that owns one connection to one bookie, and makes a new one when it is next needed.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use super::budget::{Budget, Charge, End};
use super::dial::{Dialer, Stream};
use super::health::{Health, Latency};
use super::losses::Losses;
use super::outbox::Outbox;
use super::unanswered::{Open, Unanswered};
use super::{Answer, Correlation, Lane, Reply, ReplyTo, Request, Tag, v2, v3};
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, LedgerId};

const READ_SIZE: usize = 64 << 10;
/// Deadlines are checked this many times in each request timeout, and only while requests are open.
const SWEEPS: u32 = 16;
/// A request that seems overdue gets this much more time. After a pause of this process, timers can
/// fire before the runtime has seen the replies that arrived meanwhile.
const SECOND_LOOK: Duration = Duration::from_millis(10);

pub(super) struct Outgoing {
    /// The writer, reader or recovery that sent the request. Operations take turns in the budget.
    pub(super) operation: u64,
    pub(super) ledger: LedgerId,
    pub(super) request: Request,
    pub(super) reply_to: ReplyTo,
    pub(super) at: Instant,
}

/// A request that has been sent. It is kept whole, as the bookie may refuse it.
struct Sent {
    outgoing: Outgoing,
    charge: Charge,
    deadline: Instant,
}

/// One lane to one bookie. It outlives its connections, and makes a new one when a request needs
/// it.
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
        let (mut attempts, mut budget) = (0, Budget::new(self.settings.patience()));
        let mut losses = Losses::new(self.settings.request_timeout);
        while let Some(first) = requests.recv().await {
            attempts += 1;
            let dial = self.dialer.dial(&self.bookie);
            let dialed = tokio::time::timeout(self.settings.request_timeout, dial).await;
            let (error, mut failed) = match dialed.unwrap_or(Err(BookieError::Timeout)) {
                Ok(stream) => {
                    metrics::counter!("ledger_bookie_connections_total").increment(1);
                    let mut connection =
                        Connection::new(&self, attempts, stream, &mut budget, &mut losses);
                    connection.enqueue(first);
                    let mut sweep = pin!(tokio::time::sleep(Duration::ZERO));
                    let mut pause = pin!(tokio::time::sleep(Duration::ZERO));
                    let ended = poll_fn(|cx| {
                        connection.poll(&mut requests, sweep.as_mut(), pause.as_mut(), cx)
                    });
                    let Err(error) = ended.await else { return };
                    // If the bookie closes an idle connection, that does not count as a failure of
                    // the bookie.
                    if !connection.open.is_empty() {
                        self.note(&error);
                    }
                    (error, connection.give_up(|_| true, Instant::now()))
                }
                Err(error) => {
                    self.note(&error);
                    let waiting = std::iter::from_fn(|| requests.try_recv().ok());
                    (error, std::iter::once(first).chain(waiting).collect())
                }
            };
            // The waiting requests fail too. On the next connection, their adds would overtake the
            // adds that have just failed.
            failed.extend(budget.drain());
            losses.note(&failed, &error, Instant::now());
            failed.into_iter().for_each(|outgoing| self.reply(outgoing, Err(error.clone())));
            tracing::debug!(bookie = %self.bookie, lane = ?self.lane, %error, "no connection");
        }
    }

    fn note(&self, error: &BookieError) {
        // A healthy bookie before 4.17 closes the connection on a batch read, so that is no
        // failure.
        if !(self.lane == Lane::Batches && matches!(error, BookieError::Disconnected(_))) {
            self.health.record(error, Instant::now());
        }
    }

    fn reply(&self, outgoing: Outgoing, result: Result<Answer, BookieError>) {
        let (bookie, tag) = (self.bookie.clone(), outgoing.request.tag());
        // The operation may have been dropped, or have ended without this reply.
        let _ = outgoing.reply_to.send(Reply { bookie, tag, result });
    }
}

struct Connection<'a> {
    link: &'a Link,
    number: u64,
    made: std::time::Instant,
    stream: Stream,
    outbox: Outbox,
    inbox: BytesMut,
    open: Unanswered<Sent>,
    budget: &'a mut Budget,
    losses: &'a mut Losses,
    next_id: u64,
    last_heard: Option<Instant>,
    /// Set when a sweep has found overdue requests. The next sweep fails those that are still open.
    overdue_at: Option<Instant>,
    batch: Vec<Outgoing>,
}

impl<'a> Connection<'a> {
    fn new(
        link: &'a Link,
        number: u64,
        stream: Stream,
        budget: &'a mut Budget,
        losses: &'a mut Losses,
    ) -> Self {
        Self {
            link,
            number,
            made: Instant::now().into_std(),
            stream,
            outbox: Outbox::default(),
            inbox: BytesMut::new(),
            open: Unanswered::new(),
            budget,
            losses,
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
        mut pause: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BookieError>> {
        // Read first, for two reasons. Replies that have arrived must count, even if this process
        // was paused past their deadlines. And if the bookie has closed the connection, we learn
        // that before we send new requests on it.
        while self.poll_read(cx)?.is_ready() {}
        let mut batch = std::mem::take(&mut self.batch);
        while let Poll::Ready(count) = requests.poll_recv_many(cx, &mut batch, 1024) {
            if count == 0 {
                return Poll::Ready(Ok(()));
            }
            batch.drain(..).for_each(|outgoing| self.enqueue(outgoing));
        }
        self.batch = batch;
        let now = Instant::now();
        while let Some((outgoing, charge)) = self.budget.next(now) {
            self.send(outgoing, charge);
        }
        if let Some(resumes_at) = self.budget.resumes_at() {
            pause.as_mut().reset(resumes_at);
            if pause.poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        let _ = self.outbox.poll_write(self.stream.as_mut(), cx).map_err(disconnected)?;
        while !self.open.is_empty() && sweep.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            match self.overdue_at.take() {
                Some(then) => {
                    self.expire(then)?;
                    // Waiting requests can take the places of those that have ended.
                    cx.waker().wake_by_ref();
                }
                None => {
                    self.overdue_at =
                        self.open.iter().any(|it| it.request.deadline <= now).then_some(now)
                }
            }
            let period = self.link.settings.request_timeout / SWEEPS;
            sweep.as_mut().reset(now + self.overdue_at.map_or(period, |_| SECOND_LOOK));
        }
        Poll::Pending
    }

    fn enqueue(&mut self, outgoing: Outgoing) {
        if let Request::Connect(_) = outgoing.request {
            self.link.reply(outgoing, Ok(Answer::default()));
        } else if let Err(error) = self.losses.check(&outgoing) {
            self.link.reply(outgoing, Err(error));
        } else if let Some((outgoing, charge)) = self.budget.admit(outgoing) {
            self.send(outgoing, charge);
        }
    }

    fn send(&mut self, outgoing: Outgoing, charge: Charge) {
        self.next_id += 1;
        let (ledger, tag) = (outgoing.ledger, outgoing.request.tag());
        tracing::trace!(bookie = %self.link.bookie, %ledger, ?tag, "request");
        let correlation = match (self.link.lane, tag) {
            (Lane::Adds, Tag::Add(entry)) => Correlation::Add { ledger: ledger.wire(), entry },
            _ => Correlation::Id(self.next_id),
        };
        // The time spent waiting for the budget is not the bookie's fault.
        let mut deadline = charge.sent + self.link.settings.request_timeout;
        if let Request::Poll { wait: Some(wait), .. } = outgoing.request {
            deadline += wait;
        }
        outgoing.request.clone().encode(self.next_id, ledger, &mut self.outbox);
        let request = Sent { outgoing, charge, deadline };
        self.open.insert(Open { correlation, end: self.outbox.framed(), request });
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
            if len > self.link.settings.max_reply_size() {
                let excess = BookieError::ReplyTooLarge { size: len, limit };
                // After a batch read has lost its connection, the entries are read one by one.
                let is_batch = self.link.lane == Lane::Batches;
                return Poll::Ready(Err(if is_batch { disconnected(excess) } else { excess }));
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
        // Two adds of one entry carry the same bytes, so it does not matter which of them gets
        // which reply. A reply to a request that has timed out matches nothing, and is dropped.
        let Some(open) = self.open.take(to) else { return };
        let Sent { outgoing, charge, .. } = open.request;
        let entries = result.iter().flat_map(|answer| &answer.entries);
        let mut end = End::Answered(entries.map(Bytes::len).sum());
        match (&result, outgoing.request.tag()) {
            (Err(error), _) => {
                self.link.health.record(error, now);
                if *error == BookieError::Overloaded {
                    metrics::counter!("ledger_bookie_refusals_total").increment(1);
                    end = End::Refused;
                }
            }
            // A reader measures from its call, so this latency includes the wait for the budget.
            (Ok(_), Tag::Read(_) | Tag::Batch(_)) => self.link.latency.record(now - outgoing.at),
            (Ok(_), _) => {}
        }
        self.budget.release(charge, end, now);
        if matches!(end, End::Refused) && now < outgoing.at + self.link.settings.request_timeout {
            return self.budget.retry(outgoing);
        }
        let result = result.map(|answer| Answer {
            connection: self.number,
            connected_at: Some(self.made),
            ..answer
        });
        self.link.reply(outgoing, result);
    }

    /// Fails the requests that are overdue, and the whole connection if it seems dead.
    fn expire(&mut self, now: Instant) -> Result<(), BookieError> {
        // A bookie that has moved or lost power sends no reset, so we must close a connection that
        // has been silent since an overdue request was sent. We also close it if an overdue request
        // has not even been written yet. Its payload would otherwise stay in the outbox, where no
        // limit on memory counts it any more.
        let is_stuck = |open: &Open<Sent>| {
            self.last_heard.is_none_or(|heard| heard < open.request.charge.sent)
                || self.outbox.written() < open.end
        };
        if self.open.iter().any(|open| open.request.deadline <= now && is_stuck(open)) {
            return Err(BookieError::Timeout);
        }
        let mut overdue = self.give_up(|sent| sent.deadline <= now, now);
        overdue.iter().for_each(|_| self.link.health.record(&BookieError::Timeout, now));
        // Requests that have waited in the budget for a whole timeout fail now too. Otherwise they
        // would be sent a few at a time, and each few would take another timeout to fail.
        let timeout = self.link.settings.request_timeout;
        overdue.extend(self.budget.take_behind(&overdue, |waiting| waiting.at + timeout <= now));
        self.losses.note(&overdue, &BookieError::Timeout, now);
        overdue.into_iter().for_each(|it| self.link.reply(it, Err(BookieError::Timeout)));
        Ok(())
    }

    /// Stops waiting for the open requests that `is_over` picks, and returns them.
    fn give_up(&mut self, is_over: impl Fn(&Sent) -> bool, now: Instant) -> Vec<Outgoing> {
        let over = self.open.take_all(|open| is_over(&open.request)).into_iter();
        over.map(|Open { request, .. }| {
            self.budget.release(request.charge, End::Lost, now);
            request.outgoing
        })
        .collect()
    }
}

fn disconnected(reason: impl ToString) -> BookieError {
    BookieError::Disconnected(reason.to_string().into())
}
