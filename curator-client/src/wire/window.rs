//! Limits the unanswered requests of a connection, so that a heartbeat never waits long behind
//! them.

use std::time::Duration;

use crate::clock::Moment;
use crate::request::Request;

/// The cost of a request, in addition to its bytes. Costs are counted in bytes.
const REQUEST_COST: usize = 8 << 10;

/// The limit never falls below this: about 250 small requests.
const MIN_COST: usize = 2 << 20;

/// The limit never rises above this: about 2,000 small requests.
const MAX_COST: usize = 16 << 20;

/// The cost of a connection's unanswered requests, and its limit. It does no I/O.
///
/// A server answers in order, so a heartbeat waits for everything that was sent before it. To keep
/// that wait short, the limit is [`MIN_COST`] plus what the server has recently answered within one
/// `period`. The limit grows with each reply while the server keeps up. It falls again when the
/// server slows down or has no work.
///
/// A request costs its own bytes and those of its reply. A reply is expected to be as large as the
/// last ones of its kind.
#[derive(Debug)]
pub(super) struct Window {
    period: Duration,
    /// The cost of the unanswered requests, without their replies.
    sent: usize,
    /// For each [`Kind`], how many are unanswered and how large a reply is expected to be.
    replies: [(usize, usize); 4],
    period_start: Moment,
    /// The cost that was answered in the period before this one, and in this one so far.
    answered: [usize; 2],
}

/// Requests whose replies tend to have the same size.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Get,
    Children,
    MultiRead,
    Other,
}

impl Kind {
    pub(super) fn of(request: &Request) -> Self {
        match request {
            Request::Get { .. } => Self::Get,
            Request::Children { .. } => Self::Children,
            Request::MultiRead(_) => Self::MultiRead,
            _ => Self::Other,
        }
    }
}

impl Window {
    /// A lease lasts only if round trips take less than a thirtieth of the session `timeout`. The
    /// period is about a quarter of that.
    pub(super) fn new(now: Moment, timeout: Duration) -> Self {
        let (replies, answered) = Default::default();
        Self { period: timeout / 128, sent: 0, replies, period_start: now, answered }
    }

    /// Whether another request may be sent. Only a reply can make room, so after `false` there is
    /// no need to ask again before the next reply.
    pub(super) fn has_room(&mut self, now: Moment) -> bool {
        self.advance(now);
        let expected = self.replies.iter().map(|(count, bytes)| count.saturating_mul(*bytes));
        let limit = MIN_COST.saturating_add(self.answered[0].max(self.answered[1]));
        expected.fold(self.sent, usize::saturating_add) < limit.min(MAX_COST)
    }

    pub(super) fn sent(&mut self, kind: Kind, bytes: usize) {
        self.sent += REQUEST_COST + bytes;
        self.replies[kind as usize].0 += 1;
    }

    pub(super) fn answered(&mut self, kind: Kind, bytes: usize, reply_bytes: usize, now: Moment) {
        self.advance(now);
        self.sent -= REQUEST_COST + bytes;
        let (count, expected) = &mut self.replies[kind as usize];
        (*count, *expected) = (*count - 1, reply_bytes.max(*expected - *expected / 8));
        self.answered[1] = self.answered[1].saturating_add(REQUEST_COST + bytes + reply_bytes);
    }

    fn advance(&mut self, now: Moment) {
        if now >= self.period_start + self.period {
            let age = now.since(self.period_start);
            let last = if age < self.period * 2 { self.answered[1] } else { 0 };
            (self.period_start, self.answered) = (now, [last, 0]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A period is then 100 ms.
    const TIMEOUT: Duration = Duration::from_millis(12_800);

    /// How many requests end up unanswered, if the server takes `micros` for each.
    fn depth(micros: u64, reply_bytes: usize) -> usize {
        let mut now = Moment::default();
        let (mut window, mut depth) = (Window::new(now, TIMEOUT), 0);
        for _ in 0..5000 {
            while window.has_room(now) {
                window.sent(Kind::Children, 0);
                depth += 1;
            }
            now = now + Duration::from_micros(micros);
            window.answered(Kind::Children, 0, reply_bytes, now);
            depth -= 1;
        }
        depth + 1
    }

    #[test]
    fn a_fast_server_gets_a_deep_pipeline_and_a_slow_one_a_period_of_work_more_than_the_least() {
        assert_eq!(depth(10, 0), 2048);
        assert_eq!(depth(1000, 0), 256 + 100);
        assert_eq!(depth(10_000, 0), 256 + 10);
    }

    #[test]
    fn large_replies_keep_the_pipeline_shallow() {
        assert_eq!(depth(10, (1 << 20) - REQUEST_COST), 16);
        assert_eq!(depth(50_000, (1 << 20) - REQUEST_COST), 2 + 2);
    }
}
