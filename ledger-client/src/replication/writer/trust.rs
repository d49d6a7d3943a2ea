//! Decides whose acknowledgements a writer may believe, given that bookies can lose a fence.

use std::time::{Duration, Instant};

use crate::BookieError;
use crate::model::settings::Settings;

/// Tracks which bookies' answers count towards the ack quorum.
///
/// A recovery stops a writer by fencing its bookies, which then refuse its adds. So a writer takes
/// a stored add as proof that no recovery has closed the ledger. That is sound only if bookies keep
/// their fences, and a bookie can lose one in two ways:
///
/// - **It restarts.** It then forgets a fence that it had not synced, and the fence of a ledger
///   that is deleted or of which it had no entry. We notice a restart, because it breaks the
///   connection.
/// - **Its garbage collector removes the deleted ledger,** in versions before 4.16.7 and 4.17.2
///   (BookKeeper #4462). That happens some time after a recovery and a delete. A busy writer runs
///   into the fence before then, but a writer that was idle or paused may not.
///
/// So a bookie becomes *doubted* in two cases. Either it answers on a connection that is newer than
/// our last reading of the metadata. Or it answers more than the patience plus a request timeout
/// after the last sign that the ledger was still open, which is a reading of the metadata or an
/// acknowledged entry. A doubted bookie's answers do not count until a later reading shows the
/// ledger open. The other bookies carry on meanwhile.
///
/// An idle writer can often avoid that reading. A bookie that has removed a ledger has none of its
/// entries. So the writer asks each bookie for an entry before it sends the next add, and trusts a
/// bookie that has one. Asking after the add would prove nothing, because the add creates the
/// ledger on the bookie again.
pub(super) struct Trust {
    /// The metadata showed the ledger open at some time after this.
    open_at: Instant,
    /// No recovery had ended by this time.
    alive_at: Instant,
    acknowledged_at: Instant,
    /// After this long without an acknowledgement, bookies are asked for an entry before they get
    /// the next.
    idle: Duration,
    /// An answer is doubted if it comes this long after the last sign that the ledger was open. It
    /// is `idle` plus the time that one request may take.
    stale: Duration,
    /// By position in the ensemble.
    members: Vec<Standing>,
}

#[derive(Clone, Default)]
struct Standing {
    /// If set, the bookie is doubted until a reading of the metadata that began after this time.
    doubted: Option<Instant>,
    has_entry: bool,
    /// When the bookie was asked for an entry, while we wait for its answer.
    asked_at: Option<Instant>,
    /// The bookie still had the ledger at some moment after this time.
    remembered_at: Option<Instant>,
}

impl Trust {
    pub(super) fn new(ensemble_size: usize, open_at: Instant, settings: &Settings) -> Self {
        let idle = settings.patience();
        let members = vec![Standing::default(); ensemble_size];
        Self {
            open_at,
            alive_at: open_at,
            acknowledged_at: open_at,
            idle,
            stale: idle + settings.request_timeout,
            members,
        }
    }

    pub(super) fn believes(&self, position: usize) -> bool {
        self.members[position].doubted.is_none()
    }

    pub(super) fn needs_metadata(&self) -> bool {
        self.members.iter().any(|member| member.doubted.is_some())
    }

    /// Takes a reading of the metadata that began at `started` and showed the ledger open.
    pub(super) fn confirm(&mut self, started: Instant) {
        (self.open_at, self.alive_at) = (started, self.alive_at.max(started));
        for member in &mut self.members {
            member.doubted.take_if(|since| *since < started);
        }
    }

    /// Notes that an entry that was sent at `sent` has been acknowledged.
    pub(super) fn acknowledged(&mut self, sent: Instant, now: Instant) {
        (self.alive_at, self.acknowledged_at) = (self.alive_at.max(sent), now);
    }

    /// Notes that a bookie has stored an entry, on a connection that was made at `connected_at`.
    pub(super) fn stored(&mut self, position: usize, connected_at: Option<Instant>, now: Instant) {
        self.wrote(position, now);
        let member = &mut self.members[position];
        member.has_entry = true;
        member.doubted = member.doubted.max(connected_at.filter(|at| *at >= self.open_at));
    }

    /// Notes that a bookie has accepted a write of any kind. The write may have created the ledger
    /// there again.
    pub(super) fn wrote(&mut self, position: usize, now: Instant) {
        let member = &mut self.members[position];
        let sign = member.remembered_at.map_or(self.alive_at, |at| at.max(self.alive_at));
        if sign + self.stale < now {
            member.doubted = member.doubted.max(Some(now - self.stale));
        }
    }

    /// When the writer counts as idle, unless another entry is acknowledged.
    pub(super) fn idle_at(&self) -> Instant {
        self.acknowledged_at + self.idle
    }

    /// Whether the caller should ask the bookie for an entry now. If so, it must pass the answer to
    /// [`Self::answered`].
    pub(super) fn ask(&mut self, position: usize, now: Instant) -> bool {
        let member = &mut self.members[position];
        let is_asked = member.has_entry && member.asked_at.is_none();
        if is_asked {
            member.asked_at = Some(now);
        }
        is_asked
    }

    /// Takes the bookie's answer to [`Self::ask`].
    pub(super) fn answered(&mut self, position: usize, error: Option<&BookieError>, now: Instant) {
        let member = &mut self.members[position];
        match (member.asked_at.take(), error) {
            (Some(asked_at), None) => member.remembered_at = Some(asked_at),
            (Some(_), Some(BookieError::Absent)) => member.doubted = Some(now),
            _ => {}
        }
    }

    /// The positions whose bookies have not stored any entry yet, and so cannot be asked for one.
    pub(super) fn without_entry(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&position| !self.members[position].has_entry)
    }

    /// Doubts every bookie. This is for when the steady clock has stood still, so that the times
    /// here cannot be trusted.
    pub(super) fn doubt_all(&mut self, now: Instant) {
        self.members.iter_mut().for_each(|member| member.doubted = Some(now));
    }

    /// Forgets the bookie at `position`, as another has taken its place.
    pub(super) fn replace(&mut self, position: usize) {
        self.members[position] = Standing::default();
    }
}
