//! What the server needs to know of a request, whichever protocol it came in.

use std::time::Duration;

use bytes::BytesMut;

use super::behaviour::Behaviour;
use super::store::{BookieStore, Refusal};

/// The plugin name with which a bookie that needs no login answers a login request.
pub(super) const NO_AUTH_PLUGIN: &str = "AuthDisabledPlugin";

/// A decoded request of either protocol version.
pub(super) trait Call: Send {
    fn route(&self) -> Route;

    /// Appends the reply's body to `out`. If `bookie` is an error, the reply reports that refusal.
    /// Otherwise the request is carried out.
    fn answer(self: Box<Self>, bookie: Result<Backend, Refusal>, out: &mut BytesMut);
}

/// Where a request waits before it is answered.
pub(super) enum Route {
    /// It does not wait. A real bookie has separate threads for fencing and recovery, so those
    /// requests overtake the queues.
    Direct,
    Adds,
    Reads,
    /// A long poll. It waits until the ledger's last add confirmed is above `previous`, or for
    /// `wait`.
    Poll {
        ledger: i64,
        previous: i64,
        wait: Duration,
    },
}

/// The bookie's storage and settings, which a request needs to be carried out.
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
