//! The two ends of one request: the driver's [`Call`] and the caller's [`Reply`].

use std::fmt;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::ephemerals::Admission;
use super::{Session, record};
use crate::request::{Request, Response};
use crate::watch::Registration;
use crate::watch::WatchSender;
use crate::{Deadline, Error, ErrorKind, Outcome, Result, ZPath, protocol};

/// A response, and the watch that came with it.
pub(super) type Answer = (Response, Option<Registration>);

/// Turns an answer into what the caller asked for, with paths below the given root.
/// `None` means that the answer does not fit the request.
pub(super) type Convert<T> = fn(Answer, &ZPath) -> Option<T>;

struct Slot {
    session: Session,
    /// About the memory that the call takes.
    weight: usize,
    state: Mutex<(Progress, Option<Waker>)>,
}

enum Progress {
    Queued,
    /// With the driver.
    Sent,
    Answered(Result<Answer>),
    /// The caller has the answer, or no longer wants it.
    Over,
}

/// A request and the way back to its caller. Dropping it reports a lost connection.
pub struct Call {
    request: Request,
    /// `None` once answered.
    slot: Option<Arc<Slot>>,
    role: Role,
}

/// What the end of a call means for the count of the session's ephemeral nodes.
#[derive(Clone, Copy)]
enum Role {
    Waiting,
    Admitted,
    /// The call is the session's own, and asks for their list.
    Count,
}

impl Call {
    /// What to send.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Answers the caller.
    pub fn finish(mut self, result: Result<Response>) {
        self.answer(result.map(|response| (response, None)));
    }

    /// Answers a caller who asked for a watch on `path`, which is now in place.
    pub fn finish_watching(mut self, response: Response, path: ZPath) -> WatchSender {
        let slot = self.slot.as_ref().expect("a call is answered once");
        let (sender, registration) = Registration::new(slot.session.clone(), path);
        self.answer(Ok((response, Some(registration))));
        sender
    }

    fn answer(&mut self, result: Result<Answer>) {
        let Some(slot) = self.slot.take() else { return };
        let (session, response) = (&slot.session, result.as_ref().map(|(response, _)| response));
        match self.role {
            Role::Waiting => {}
            Role::Admitted => session.core.ephemerals.lock().settle(&self.request, response),
            Role::Count => {
                let timeout = session.timeout().unwrap_or(session.shared.settings.session_timeout);
                session.core.ephemerals.lock().counted(response, timeout);
                session.core.outbox.wake();
            }
        }
        let mut state = slot.state.lock();
        if matches!(state.0, Progress::Over) {
            // The result is dropped after the lock, since a watch in it reports to the outbox.
            return drop(state);
        }
        state.0 = Progress::Answered(result.map_err(|error| match error.outcome() {
            Outcome::Unknown if self.request.is_write() => error.in_doubt(),
            _ => error,
        }));
        let waker = state.1.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Says whether the session has room for the ephemeral nodes that the call creates.
    pub(super) fn admit(&mut self) -> Admission {
        let Some(slot) = &self.slot else { return Admission::Send };
        let limit = record::limit(&slot.session.shared.settings);
        let admission = slot.session.core.ephemerals.lock().admit(&self.request, limit);
        if matches!(admission, Admission::Send) {
            self.role = Role::Admitted;
        }
        admission
    }

    /// A call that lists the ephemeral nodes of this call's session, and that nobody waits for.
    pub(super) fn count_ephemerals(&self) -> Self {
        let slot = self.slot.as_ref().map(|slot| {
            let state = Mutex::new((Progress::Over, None));
            Arc::new(Slot { session: slot.session.clone(), weight: 0, state })
        });
        Self { request: Request::Ephemerals { prefix: ZPath::root() }, slot, role: Role::Count }
    }

    /// Marks the call as sent, unless its caller has cancelled it.
    pub(super) fn start(&mut self) -> bool {
        self.slot.as_ref().is_some_and(|slot| {
            let mut state = slot.state.lock();
            let is_wanted = matches!(state.0, Progress::Queued);
            if is_wanted {
                state.0 = Progress::Sent;
            }
            is_wanted
        })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.slot.as_ref().is_none_or(|slot| matches!(slot.state.lock().0, Progress::Over))
    }

    pub(super) fn weight(&self) -> usize {
        self.slot.as_ref().map_or(0, |slot| slot.weight)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.slot.is_some() {
            self.answer(Err(Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown)));
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.request.name()).finish()
    }
}

/// The future answer to a request that is already queued.
///
/// # Cancel safety
/// If it is dropped before the request has left, the request is never sent. After that a write
/// may still be applied, and a watch that a read sets is removed again.
#[must_use = "dropping a reply cancels its request, unless that has already left"]
pub struct Reply<T> {
    slot: Arc<Slot>,
    /// The caller's paths: one for each operation of a multi, and otherwise one at most.
    paths: Paths,
    is_write: bool,
    convert: Convert<T>,
}

pub(super) enum Paths {
    None,
    One(ZPath),
    Each(Vec<ZPath>),
}

impl<T> Reply<T> {
    pub(super) fn send(
        session: &Session,
        request: Request,
        paths: Paths,
        convert: Convert<T>,
    ) -> Self {
        let size = protocol::encode::request_size(&request);
        let limit = session.shared.settings.max_request_bytes;
        let weight = size + size_of::<Call>() + size_of::<Slot>();
        let state = Mutex::new((Progress::Queued, None));
        let slot = Arc::new(Slot { session: session.clone(), weight, state });
        let reply = Self { slot: slot.clone(), paths, is_write: request.is_write(), convert };
        let call = Call { request, slot: Some(slot), role: Role::Waiting };
        if size > limit {
            // The server would answer by closing the connection.
            let detail =
                "raise `max_request_bytes` only together with the servers' `jute.maxbuffer`";
            call.finish(Err(Error::not_sent(ErrorKind::TooLarge { size, limit }, detail)));
        } else if let Err(error) = record::check(&call.request, size, &session.shared) {
            call.finish(Err(error));
        } else if call.request.has_ambiguous_version() {
            let detail = "the server would take version -1 for any version";
            call.finish(Err(Error::not_sent(ErrorKind::InvalidArgument, detail)));
        } else {
            session.core.outbox.submit(call);
        }
        reply
    }

    /// Waits for the answer until `deadline`.
    ///
    /// # Errors
    /// The request's own, or [`ErrorKind::Timeout`] with an outcome that says whether it had left.
    pub async fn until(mut self, deadline: impl Into<Deadline>) -> Result<T> {
        if let Some(result) = deadline.into().run(&mut self).await {
            return result;
        }
        let timeout = |outcome| Error::new(ErrorKind::Timeout, outcome);
        let result = match self.withdraw() {
            Progress::Answered(result) => result,
            Progress::Sent if self.is_write => Err(timeout(Outcome::Unknown).in_doubt()),
            Progress::Sent | Progress::Over => Err(timeout(Outcome::Unknown)),
            Progress::Queued => Err(self.slot.session.shared.explain(timeout(Outcome::NotSent))),
        };
        self.present(result)
    }

    /// Cancels the request if it has not left yet. Otherwise the reply comes back, for clean-up
    /// that needs to know what the request did.
    pub fn cancel_unless_sent(self) -> Option<Self> {
        let mut state = self.slot.state.lock();
        if !matches!(state.0, Progress::Queued) {
            drop(state);
            return Some(self);
        }
        *state = (Progress::Over, None);
        drop(state);
        self.slot.session.core.outbox.cancelled(self.slot.weight);
        None
    }

    fn withdraw(&mut self) -> Progress {
        // The waker goes too. It would keep its task's memory for as long as the call is queued.
        let (progress, _) = mem::replace(&mut *self.slot.state.lock(), (Progress::Over, None));
        if matches!(progress, Progress::Queued) {
            self.slot.session.core.outbox.cancelled(self.slot.weight);
        }
        progress
    }

    /// Puts a result into the caller's terms.
    fn present(&self, result: Result<Answer>) -> Result<T> {
        let session = &self.slot.session;
        let converted = result.and_then(|mut answer| {
            if let (Response::MultiRead(results), Paths::Each(paths)) = (&mut answer.0, &self.paths)
            {
                for (result, path) in results.iter_mut().zip(paths) {
                    if let Err(error) = result {
                        *error = error.clone().with_path(path.clone());
                    }
                }
            }
            (self.convert)(answer, &session.root).ok_or_else(|| {
                let error = Error::new(ErrorKind::InvalidData, Outcome::Unknown)
                    .with_detail("the reply does not fit the request");
                if self.is_write { error.in_doubt() } else { error }
            })
        });
        converted.map_err(|mut error| {
            // The connection of a closing client may break before the server has answered.
            if error.kind() == ErrorKind::ConnectionLoss && session.shared.closed.is_cancelled() {
                error = error.recast(ErrorKind::Closed);
            }
            let chroot = &session.shared.settings.chroot;
            if error.kind() == ErrorKind::NoNode && !chroot.is_root() && !session.root.is_root() {
                error = error.with_detail(format!("under the chroot {chroot}"));
            }
            let path = match &self.paths {
                Paths::None => None,
                Paths::One(path) => Some(path),
                Paths::Each(paths) => error.operation().and_then(|index| paths.get(index)),
            };
            path.into_iter().cloned().fold(error, Error::with_path)
        })
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.slot.state.lock();
        match mem::replace(&mut state.0, Progress::Over) {
            Progress::Answered(result) => {
                drop(state);
                Poll::Ready(self.present(result))
            }
            waiting => {
                *state = (waiting, Some(cx.waker().clone()));
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("session", &self.slot.session).finish_non_exhaustive()
    }
}
