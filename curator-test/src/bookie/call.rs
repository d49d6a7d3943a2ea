//! What the server needs to know of a request, whichever protocol it came in.

use std::time::Duration;

use bytes::BytesMut;

use super::behaviour::Behaviour;
use super::store::{BookieStore, Refusal};

/// The answer of a bookie that needs no login.
pub(super) const NO_AUTH_PLUGIN: &str = "AuthDisabledPlugin";

pub(super) trait Call: Send {
    fn route(&self) -> Route;

    /// Carries the request out on `bookie`, or reports the refusal, and appends the reply's body.
    fn answer(self: Box<Self>, bookie: Result<Backend, Refusal>, out: &mut BytesMut);
}

/// Where a request waits before it is answered.
pub(super) enum Route {
    /// Nowhere. Fencing and recovery have threads of their own, and so overtake the queues.
    Direct,
    Adds,
    Reads,
    /// Until the ledger's last add confirmed passes `previous`, for at most `wait`.
    Poll {
        ledger: i64,
        previous: i64,
        wait: Duration,
    },
}

/// The bookie as a request finds it.
pub(super) struct Backend<'a> {
    pub(super) store: &'a mut BookieStore,
    pub(super) behaviour: &'a Behaviour,
}

impl Backend<'_> {
    /// Recovery must be able to finish on a read-only bookie, so urgent writes pass.
    pub(super) fn check_writable(&self, is_urgent: bool) -> Result<(), Refusal> {
        if self.behaviour.read_only && !is_urgent { Err(Refusal::ReadOnly) } else { Ok(()) }
    }
}
