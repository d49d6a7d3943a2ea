//! The state of one request, which its caller and the driver share.

use std::task::Waker;

use parking_lot::Mutex;

use super::Session;
use crate::Result;
use crate::request::{Request, Response};
use crate::watch::Registration;

/// A response, and the watch that came with it. The box keeps answers without a watch small.
pub(super) type Answer = (Response, Option<Box<Registration>>);

/// One request and how far it has got.
///
/// The caller's [`Reply`](super::Reply) and the driver's [`Call`](super::Call) each point to it. The
/// request stays here from start to end, so that the queues on its way move only pointers.
pub(super) struct Exchange {
    /// The caller's handle, whose root turns the server's paths back into the caller's.
    pub(super) session: Session,
    pub(super) request: Request,
    /// Roughly how much memory the request takes, which counts against the outbox's limit.
    pub(super) weight: usize,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) progress: Progress,
    /// The task that waits for the answer.
    pub(super) caller: Option<Waker>,
}

/// A request passes through these states in order. It may skip some, and never goes back.
pub(super) enum Progress {
    /// It waits in the outbox. If it is cancelled now, it is never sent.
    Queued,
    /// The driver has taken it.
    Sent,
    /// The answer waits for the caller.
    Answered(Result<Answer>),
    /// The caller has the answer, or no longer wants it.
    Over,
}

impl Exchange {
    /// `size` is the length of the encoded request.
    pub(super) fn new(session: Session, request: Request, size: usize, progress: Progress) -> Self {
        let state = Mutex::new(State { progress, caller: None });
        Self { session, request, weight: size + size_of::<Self>(), state }
    }
}
