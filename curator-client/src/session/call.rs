//! The driver's end of a request.

use std::fmt;
use std::sync::Arc;

use super::ephemerals::Admission;
use super::exchange::{Answer, Exchange, Progress};
use super::record;
use crate::request::{Request, Response};
use crate::watch::{Registration, WatchSender};
use crate::{Error, ErrorKind, Outcome, Result, ZPath};

/// A request that a driver must answer. Dropping it tells the caller that the connection was lost.
pub struct Call {
    exchange: Arc<Exchange>,
    role: Role,
    is_answered: bool,
}

/// What the answer to a call means for the session's [count](super::ephemerals) of ephemeral nodes.
#[derive(Clone, Copy)]
enum Role {
    /// The call is not counted yet.
    Waiting,
    /// The call is counted, and its answer must be reported to the count.
    Admitted,
    /// The session itself made the call, to list its ephemeral nodes.
    Count,
}

impl Call {
    pub(super) fn new(exchange: Arc<Exchange>) -> Self {
        Self { exchange, role: Role::Waiting, is_answered: false }
    }

    /// What to send.
    pub fn request(&self) -> &Request {
        &self.exchange.request
    }

    /// Answers the caller.
    pub fn finish(mut self, result: Result<Response>) {
        self.answer(result.map(|response| (response, None)));
    }

    /// Answers a caller who asked for a watch on `path`, which is now in place.
    pub fn finish_watching(mut self, response: Response, path: ZPath) -> WatchSender {
        let (sender, registration) = Registration::new(self.exchange.session.clone(), path);
        self.answer(Ok((response, Some(Box::new(registration)))));
        sender
    }

    fn answer(&mut self, result: Result<Answer>) {
        self.is_answered = true;
        let Exchange { session, request, state, .. } = &*self.exchange;
        let response = result.as_ref().map(|(response, _)| response);
        match self.role {
            Role::Waiting => {}
            Role::Admitted => session.core.ephemerals.lock().settle(request, response),
            Role::Count => {
                let timeout = session.timeout().unwrap_or(session.shared.settings.session_timeout);
                session.core.ephemerals.lock().counted(response, timeout);
                session.core.outbox.wake();
            }
        }
        let mut state = state.lock();
        if matches!(state.progress, Progress::Over) {
            // Dropping a watch in the result locks the outbox, so this lock is released first.
            return drop(state);
        }
        state.progress = Progress::Answered(result.map_err(|error| match error.outcome() {
            Outcome::Unknown if request.is_write() => error.in_doubt(),
            _ => error,
        }));
        let caller = state.caller.take();
        drop(state);
        if let Some(caller) = caller {
            caller.wake();
        }
    }

    /// Says whether the session has room for the ephemeral nodes that the call creates.
    pub(super) fn admit(&mut self) -> Admission {
        let Exchange { session, request, .. } = &*self.exchange;
        let limit = record::limit(&session.shared.settings);
        let admission = session.core.ephemerals.lock().admit(request, limit);
        if matches!(admission, Admission::Send) {
            self.role = Role::Admitted;
        }
        admission
    }

    /// A call that lists the ephemeral nodes of this call's session, and that nobody waits for.
    pub(super) fn count_ephemerals(&self) -> Self {
        let request = Request::Ephemerals { prefix: ZPath::root() };
        let exchange = Exchange::new(self.exchange.session.clone(), request, 0, Progress::Over);
        Self { exchange: Arc::new(exchange), role: Role::Count, is_answered: false }
    }

    /// Marks the call as sent. It returns false if the caller has cancelled it.
    pub(super) fn start(&mut self) -> bool {
        let mut state = self.exchange.state.lock();
        let is_wanted = matches!(state.progress, Progress::Queued);
        if is_wanted {
            state.progress = Progress::Sent;
        }
        is_wanted
    }

    pub(super) fn is_cancelled(&self) -> bool {
        matches!(self.exchange.state.lock().progress, Progress::Over)
    }

    pub(super) fn weight(&self) -> usize {
        self.exchange.weight
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.is_answered {
            self.answer(Err(Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown)));
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.request().name()).finish()
    }
}
