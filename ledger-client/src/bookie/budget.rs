//! How much one client may ask of one bookie at a time, and whose request goes next.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use tokio::time::Instant;

use super::Request;
use super::connection::Outgoing;
use crate::model::backoff::Backoff;

/// The most that the open requests of one class may carry or bring back, plus one request.
const MAX_BYTES: usize = 32 << 20;
/// The size that a reply is assumed to have until real replies have been seen.
const FIRST_REPLY_SIZE: usize = 256 << 10;

/// A kind of request. Each kind uses up another resource of the bookie, and so has its own limit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Write,
    Read,
    Batch,
    LongPoll,
}

impl Class {
    const ALL: [Self; 4] = [Self::Write, Self::Read, Self::Batch, Self::LongPoll];

    fn of(request: &Request) -> Self {
        match request {
            Request::Add { .. } | Request::WriteLac { .. } | Request::Force => Self::Write,
            Request::BatchRead { .. } => Self::Batch,
            Request::Poll { wait: Some(_), .. } => Self::LongPoll,
            _ => Self::Read,
        }
    }

    /// The most requests that may be open.
    ///
    /// A stock bookie queues 10,000 adds for all its clients, and refuses more. It also has 10,000
    /// permits for reads of every kind, and blocks a network thread while none is free. In 4.18.0
    /// that same thread has to return the permits of batch reads, so the bookie hangs for good
    /// once batch reads hold them all. It gives no warning, so we keep very far from that.
    fn ceiling(self) -> usize {
        match self {
            Self::Write => 4096,
            Self::Read => 512,
            Self::Batch => 32,
            Self::LongPoll => 1024,
        }
    }
}

/// How an open request ended.
#[derive(Clone, Copy)]
pub(super) enum End {
    /// The bookie answered, with so many bytes of entries.
    Answered(usize),
    /// The bookie said "too many requests".
    Refused,
    /// It timed out, or its connection broke.
    Lost,
}

/// What an open request takes from the budget, until it is [released](Budget::release).
#[derive(Clone, Copy)]
pub(super) struct Charge {
    class: Class,
    bytes: usize,
    pub(super) sent: Instant,
}

/// The limits on one connection's open requests, and the requests that wait for them.
///
/// Every writer, reader and recovery of a client sends through the same connections, so they all
/// share this budget. Each [`Class`] of request (write, read, batch read and long poll) has a
/// *window*: the number of requests that may be unanswered.
///
/// A window starts at the ceiling of its class. It halves when the bookie refuses a request, loses
/// one, or is slow to serve a read, but at most once for each round trip. After a refusal, nothing
/// of that class is sent for a while. Whenever as many requests have been answered as the window
/// holds, it grows by a 32nd of the ceiling.
///
/// Requests that do not fit wait in one queue for each *operation*, such as a writer or a reader,
/// and the queues take turns. The queues need no bound, as each operation limits its own requests.
pub(super) struct Budget {
    windows: [Window; 4],
    /// A read that takes longer than this shows that the bookie is overloaded.
    slow: Duration,
}

struct Window {
    size: usize,
    open: usize,
    open_bytes: usize,
    /// The size of the largest recent replies.
    reply_size: usize,
    /// The answers since the size last changed.
    answers: usize,
    halved_at: Option<Instant>,
    paused_until: Option<Instant>,
    backoff: Backoff,
    /// The requests that the bookie has refused. They are sent again before any others.
    refused: VecDeque<Outgoing>,
    queues: HashMap<u64, VecDeque<Outgoing>>,
    /// The operations that have a queue, in the order in which they are served.
    turns: VecDeque<u64>,
}

impl Budget {
    pub(super) fn new(slow: Duration) -> Self {
        let window = |class: Class| Window {
            size: class.ceiling(),
            open: 0,
            open_bytes: 0,
            reply_size: FIRST_REPLY_SIZE,
            answers: 0,
            halved_at: None,
            paused_until: None,
            backoff: Backoff::default(),
            refused: VecDeque::new(),
            queues: HashMap::new(),
            turns: VecDeque::new(),
        };
        Self { windows: Class::ALL.map(window), slow }
    }

    /// Gives the request back if it may be sent now, and otherwise keeps it for [`Self::next`].
    pub(super) fn admit(&mut self, mut outgoing: Outgoing) -> Option<(Outgoing, Charge)> {
        // If all places for long polls are taken, one may not come free for seconds. So this
        // request is sent as a short poll instead.
        if let Request::Poll { wait, .. } = &mut outgoing.request
            && !self.windows[Class::LongPoll as usize].has_room()
        {
            *wait = None;
        }
        let class = Class::of(&outgoing.request);
        let window = &mut self.windows[class as usize];
        if window.has_room() && window.refused.is_empty() && window.turns.is_empty() {
            let charge = window.charge(class, &outgoing.request, outgoing.at);
            return Some((outgoing, charge));
        }
        let queue = window.queues.entry(outgoing.operation).or_default();
        if queue.is_empty() {
            window.turns.push_back(outgoing.operation);
        }
        queue.push_back(outgoing);
        None
    }

    /// A waiting request whose turn has come. Those whose operation is gone are never sent.
    pub(super) fn next(&mut self, now: Instant) -> Option<(Outgoing, Charge)> {
        for (class, window) in Class::ALL.into_iter().zip(&mut self.windows) {
            window.paused_until.take_if(|until| *until <= now);
            while window.has_room()
                && let Some(outgoing) = window.pop()
            {
                if !outgoing.reply_to.is_closed() {
                    let charge = window.charge(class, &outgoing.request, now);
                    return Some((outgoing, charge));
                }
            }
        }
        None
    }

    pub(super) fn release(&mut self, charge: Charge, end: End, now: Instant) {
        let window = &mut self.windows[charge.class as usize];
        window.open -= 1;
        window.open_bytes -= charge.bytes;
        // A request that was sent before the window last halved says nothing about the window's
        // present size.
        let is_news = window.halved_at.is_none_or(|halved| halved < charge.sent);
        let is_behind = match end {
            End::Answered(bytes) => {
                window.reply_size = bytes.max(window.reply_size - window.reply_size / 8);
                matches!(charge.class, Class::Read | Class::Batch) && now - charge.sent > self.slow
            }
            End::Refused | End::Lost => true,
        };
        if is_news && is_behind {
            window.size = window.size.div_ceil(2);
            (window.halved_at, window.answers) = (Some(now), 0);
            if let End::Refused = end {
                window.paused_until = Some(now + window.backoff.pause());
            }
        } else if is_news {
            window.backoff.reset();
            window.answers += 1;
            if window.answers >= window.size {
                let ceiling = charge.class.ceiling();
                (window.size, window.answers) = (ceiling.min(window.size + ceiling / 32), 0);
            }
        }
    }

    /// Keeps a request that the bookie has refused, to be sent again.
    pub(super) fn retry(&mut self, outgoing: Outgoing) {
        // An add that is refused a second time must not fall behind its writer's later ones.
        let order = |it: &Outgoing| match &it.request {
            Request::Add { entry, .. } => (it.at, entry.number()),
            _ => (it.at, 0),
        };
        let refused = &mut self.windows[Class::of(&outgoing.request) as usize].refused;
        refused.insert(refused.partition_point(|it| order(it) <= order(&outgoing)), outgoing);
    }

    /// Removes the waiting requests that should fail together with the `lost` ones: each queue of
    /// the same class whose first request `is_over`. The whole queue is taken, so that no add is
    /// sent while an earlier add of the same writer has failed.
    pub(super) fn take_behind(
        &mut self,
        lost: &[Outgoing],
        is_over: impl Fn(&Outgoing) -> bool,
    ) -> Vec<Outgoing> {
        let mut taken = Vec::new();
        for (class, window) in Class::ALL.into_iter().zip(&mut self.windows) {
            if lost.iter().any(|outgoing| Class::of(&outgoing.request) == class) {
                if window.refused.front().is_some_and(&is_over) {
                    taken.extend(window.refused.drain(..));
                }
                window.turns.retain(|operation| {
                    let stays = !window.queues[operation].front().is_some_and(&is_over);
                    if !stays {
                        taken.extend(window.queues.remove(operation).into_iter().flatten());
                    }
                    stays
                });
            }
        }
        taken
    }

    /// When a pause ends, so that [`Self::next`] may have more.
    pub(super) fn resumes_at(&self) -> Option<Instant> {
        self.windows.iter().filter_map(|window| window.paused_until).min()
    }

    /// Takes all waiting requests.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Outgoing> {
        self.windows.iter_mut().flat_map(|window| std::iter::from_fn(|| window.pop()))
    }
}

impl Window {
    fn has_room(&self) -> bool {
        self.open < self.size && self.open_bytes < MAX_BYTES && self.paused_until.is_none()
    }

    fn charge(&mut self, class: Class, request: &Request, sent: Instant) -> Charge {
        let bytes = match (request, class) {
            (Request::Add { entry, .. }, _) => entry.stored_len(),
            (_, Class::Read | Class::Batch) => self.reply_size,
            (_, Class::Write | Class::LongPoll) => 0,
        };
        self.open += 1;
        self.open_bytes += bytes;
        Charge { class, bytes, sent }
    }

    fn pop(&mut self) -> Option<Outgoing> {
        if let Some(refused) = self.refused.pop_front() {
            return Some(refused);
        }
        let operation = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&operation).expect("an operation with a turn has a queue");
        let outgoing = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&operation);
        } else {
            self.turns.push_back(operation);
        }
        outgoing
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;
    use crate::LedgerId;
    use crate::bookie::tests::add;
    use crate::bookie::{Reply, ReplyTo, Tag};

    const MS: Duration = Duration::from_millis(1);

    struct Bench {
        budget: Budget,
        now: Instant,
        open: Vec<(Outgoing, Charge)>,
        replies: (ReplyTo, mpsc::UnboundedReceiver<Reply>),
    }

    impl Bench {
        fn new() -> Self {
            let (budget, replies) = (Budget::new(1000 * MS), mpsc::unbounded_channel());
            Self { budget, now: Instant::now(), open: Vec::new(), replies }
        }

        fn ask(&mut self, operation: u64, count: i64, request: fn(i64) -> Request) {
            for request in (0..count).map(request) {
                let (ledger, reply_to) = (LedgerId(0), self.replies.0.clone());
                let outgoing = Outgoing { operation, ledger, request, reply_to, at: self.now };
                self.open.extend(self.budget.admit(outgoing));
            }
        }

        /// Ends all open requests after `delay`, and returns how many are sent in their place.
        fn round(&mut self, end: End, delay: Duration) -> usize {
            self.now += delay;
            for (outgoing, charge) in self.open.drain(..) {
                self.budget.release(charge, end, self.now);
                if let End::Refused = end {
                    self.budget.retry(outgoing);
                }
            }
            self.now += MS;
            self.open.extend(std::iter::from_fn(|| self.budget.next(self.now)));
            self.open.len()
        }
    }

    fn batch(first: i64) -> Request {
        Request::BatchRead { first, count: 100, max_bytes: 1000 }
    }

    #[test]
    fn a_newcomer_takes_turns_with_an_operation_that_has_asked_for_much() {
        let mut bench = Bench::new();
        bench.ask(1, 10_000, batch);
        bench.ask(2, 100, batch);
        assert_eq!(bench.open.len(), 32);
        assert_eq!(bench.round(End::Answered(10), MS), 32);
        assert_eq!(bench.open.iter().filter(|(sent, _)| sent.operation == 2).count(), 16);
    }

    #[test]
    fn refusals_halve_the_window_once_and_go_again_in_order_after_a_pause() {
        let mut bench = Bench::new();
        bench.ask(1, 10_000, batch);
        assert_eq!(bench.round(End::Refused, MS), 0);
        assert!(bench.budget.resumes_at().is_some());
        assert_eq!(bench.round(End::Refused, 20 * MS), 16);
        assert!(bench.open.iter().map(|(sent, _)| sent.request.tag()).eq((0..16).map(Tag::Batch)));
        let sizes: Vec<_> = (0..18).map(|_| bench.round(End::Answered(10), MS)).collect();
        assert!(sizes.into_iter().eq((17..=32).chain([32, 32])));
    }

    #[test]
    fn adds_that_are_refused_twice_keep_their_order() {
        let mut bench = Bench::new();
        bench.ask(1, 4096, |entry| add(LedgerId(0), entry));
        for window in [2048, 1024] {
            assert_eq!(bench.round(End::Refused, MS), 0);
            assert_eq!(bench.round(End::Refused, 5000 * MS), window);
        }
        assert!(bench.open.iter().map(|(sent, _)| sent.request.tag()).eq((0..1024).map(Tag::Add)));
    }

    #[test]
    fn slow_and_large_replies_narrow_the_window_but_never_shut_it() {
        let mut bench = Bench::new();
        bench.ask(1, 10_000, batch);
        let sizes: Vec<_> = (0..7).map(|_| bench.round(End::Answered(10), 2000 * MS)).collect();
        assert_eq!(sizes, [16, 8, 4, 2, 1, 1, 1]);

        let mut bench = Bench::new();
        bench.ask(1, 10_000, |entry| Request::Read { entry });
        assert_eq!(bench.round(End::Answered(4 << 20), MS), 8);
    }

    #[test]
    fn long_polls_hold_up_nothing() {
        let mut bench = Bench::new();
        bench.ask(1, 1030, |previous| Request::Poll { previous, wait: Some(MS) });
        let is_long = |(sent, _): &&(Outgoing, _)| Class::of(&sent.request) == Class::LongPoll;
        assert_eq!((bench.open.len(), bench.open.iter().filter(is_long).count()), (1030, 1024));
    }

    #[test]
    fn what_a_dropped_operation_has_queued_is_never_sent() {
        let mut bench = Bench::new();
        bench.ask(1, 100, batch);
        bench.replies.1.close();
        assert_eq!(bench.round(End::Answered(10), MS), 0);
        assert_eq!(bench.budget.drain().count(), 0);
    }
}
