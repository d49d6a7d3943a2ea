use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::ProxyState;
use super::frame::{Direction, Frame, Op};
use crate::wait::within;

type Condition = Arc<dyn Fn(&Frame) -> bool + Send + Sync>;
type Edit = Arc<Mutex<dyn FnMut(&mut Vec<u8>) + Send>>;

/// Picks frames, for a rule or for counting. Each method narrows the choice.
///
/// ```
/// use curator_test::{Match, Op};
///
/// let lock_attempts = Match::request(Op::Create).path_contains("-lock-");
/// let big_replies = Match::replies().when(|frame| frame.body.len() > 1024);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Match(Condition);

impl Match {
    /// Every frame on its way to the server.
    pub fn requests() -> Self {
        Self(Arc::new(|frame| frame.direction == Direction::ToServer))
    }

    /// Every frame on its way to the client, watch events included.
    pub fn replies() -> Self {
        Self(Arc::new(|frame| frame.direction == Direction::ToClient))
    }

    /// Requests for `op`.
    pub fn request(op: Op) -> Self {
        Self::requests().when(move |frame| frame.op == op)
    }

    /// Replies to requests for `op`; with [`Op::WatchEvent`], watch events.
    pub fn reply(op: Op) -> Self {
        Self::replies().when(move |frame| frame.op == op)
    }

    /// Only frames with `part` in one of their [paths](Frame::paths).
    pub fn path_contains(self, part: impl Into<String>) -> Self {
        let part = part.into();
        self.when(move |frame| frame.paths.iter().any(|path| path.contains(&part)))
    }

    /// Only frames for which `condition` holds. It must not call the proxy.
    pub fn when(self, condition: impl Fn(&Frame) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |frame| self.matches(frame) && condition(frame)))
    }

    /// Whether `frame` is picked.
    pub fn matches(&self, frame: &Frame) -> bool {
        self.0(frame)
    }
}

impl fmt::Debug for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Match").finish_non_exhaustive()
    }
}

#[derive(Clone)]
pub(super) enum Action {
    Pass,
    Discard,
    Cut,
    LoseReply,
    Hold,
    Rewrite(Edit),
    ReplaceRaw(Bytes),
}

/// What a rule does to a frame, and the channel through which its [`Rule`] learns that it fired.
#[derive(Clone)]
pub(super) struct Effect {
    pub(super) action: Action,
    pub(super) released: CancellationToken,
    first: watch::Sender<Option<Frame>>,
}

impl Effect {
    pub(super) fn report(&self, frame: &Frame) {
        self.first.send_modify(|first| _ = first.get_or_insert_with(|| frame.clone()));
    }
}

struct Armed {
    frames: Match,
    skip: usize,
    always: bool,
    effect: Effect,
}

/// The rules that wait for a frame, oldest first.
#[derive(Default)]
pub(super) struct Rules(Vec<Armed>);

impl Rules {
    /// Finds the oldest rule that matches `frame` and has no frames left to skip. Unless the rule
    /// is for `always`, it is removed.
    pub(super) fn claim(&mut self, frame: &Frame) -> Option<Effect> {
        self.0.retain(|rule| !rule.effect.released.is_cancelled());
        let index = self.0.iter_mut().position(|rule| {
            let picked = rule.frames.matches(frame);
            let due = picked && rule.skip == 0;
            rule.skip = rule.skip.saturating_sub(picked.into());
            due
        })?;
        Some(if self.0[index].always {
            self.0[index].effect.clone()
        } else {
            self.0.remove(index).effect
        })
    }
}

/// A rule whose action is still to be chosen. [`Proxy::on`](crate::Proxy::on) makes it.
#[derive(Clone, Debug)]
#[must_use = "a rule is armed by choosing its action"]
pub struct RuleBuilder<'a> {
    pub(super) proxy: &'a ProxyState,
    pub(super) frames: Match,
    pub(super) skip: usize,
    pub(super) always: bool,
}

impl RuleBuilder<'_> {
    /// Lets `count` matching frames pass first.
    pub fn skip(self, count: usize) -> Self {
        Self { skip: count, ..self }
    }

    /// Acts on every matching frame until the rule is dropped, not only on the next.
    pub fn always(self) -> Self {
        Self { always: true, ..self }
    }

    /// Lets the frame pass unchanged. Use [`Rule::fired`] to wait for it.
    pub fn observe(self) -> Rule {
        self.arm(Action::Pass)
    }

    /// Drops the frame and keeps the connection.
    pub fn discard(self) -> Rule {
        self.arm(Action::Discard)
    }

    /// Drops the frame and cuts its connection.
    pub fn cut(self) -> Rule {
        self.arm(Action::Cut)
    }

    /// Lets the request reach the server, then drops its reply and cuts the connection.
    ///
    /// The rule fires with the reply, whether that reports success or an error. Only ZooKeeper's
    /// frames carry a request id, so with other framings the next reply on the connection is
    /// dropped. If the rule matches replies instead of requests, this is the same as
    /// [`cut`](Self::cut).
    pub fn lose_reply(self) -> Rule {
        self.arm(Action::LoseReply)
    }

    /// Holds the frame, and all that follows it in its direction, until [`Rule::release`].
    pub fn hold(self) -> Rule {
        self.arm(Action::Hold)
    }

    /// Lets `edit` change the frame's body. The length prefix is adjusted.
    pub fn rewrite(self, edit: impl FnMut(&mut Vec<u8>) + Send + 'static) -> Rule {
        self.arm(Action::Rewrite(Arc::new(Mutex::new(edit))))
    }

    /// Sends `bytes` exactly as they are in place of the frame and its length prefix.
    pub fn replace_raw(self, bytes: impl Into<Bytes>) -> Rule {
        self.arm(Action::ReplaceRaw(bytes.into()))
    }

    fn arm(self, action: Action) -> Rule {
        let Self { proxy, frames, skip, always } = self;
        let (first, fired) = watch::channel(None);
        let released = CancellationToken::new();
        let rule = Rule { fired, _armed: released.clone().drop_guard() };
        let effect = Effect { action, released, first };
        proxy.rules.lock().0.push(Armed { frames, skip, always, effect });
        rule
    }
}

/// An armed rule. Dropping it disarms the rule and releases what it holds.
#[derive(Debug)]
#[must_use = "dropping a rule disarms it"]
pub struct Rule {
    fired: watch::Receiver<Option<Frame>>,
    _armed: DropGuard,
}

impl Rule {
    /// Waits until the rule has acted, and returns the first frame that it acted on.
    ///
    /// # Panics
    ///
    /// After [`PATIENCE`](crate::PATIENCE), or if the frame's connection ended first.
    #[track_caller]
    pub fn fired(&self) -> impl Future<Output = Frame> + use<> {
        let mut fired = self.fired.clone();
        within("a rule of the proxy fires", async move {
            let first = fired.wait_for(Option::is_some).await.ok().and_then(|first| first.clone());
            first.expect("the rule, its connection or the proxy ended before the rule fired")
        })
    }

    /// Whether the rule has acted.
    pub fn has_fired(&self) -> bool {
        self.fired.borrow().is_some()
    }

    /// Lets held frames go on, and disarms the rule.
    pub fn release(self) {}
}
