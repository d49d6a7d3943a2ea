//! Decides whose acknowledgements a writer may believe, given that bookies can lose a fence.

use std::time::{Duration, Instant};

use crate::BookieError;
use crate::model::settings::Settings;

/// An acknowledgement proves that no recovery has ended the ledger only if the bookie still has any
/// fence that it was given. It can lose one in two ways:
///
/// - **It restarts.** That loses the fence of a ledger of which it held no entry, that of a deleted
///   ledger, and one that it had not synced. A restart breaks the connection.
/// - **It collects the deleted ledger,** before 4.16.7 and 4.17.2 (BookKeeper #4462). That follows a
///   recovery and a delete, so a busy writer meets the fence first. One that was idle or paused may
///   not.
///
/// So a bookie is *doubted* once it answers on a connection that is newer than the last reading of
/// the metadata, or long after the last sign that the ledger was there. Its acknowledgements do not
/// count until a later reading shows the ledger open. The other bookies carry on meanwhile.
///
/// A bookie that has collected a ledger denies its entries. So a writer that was idle asks each
/// bookie for an entry before it sends the next, and needs no metadata if they have one. Asking
/// afterwards would prove nothing, as the add makes the ledger anew.
pub(super) struct Trust {
    /// The metadata showed the ledger open at some time after this.
    open_at: Instant,
    /// No recovery had ended by this time.
    alive_at: Instant,
    acknowledged_at: Instant,
    /// So long after the last acknowledgement, bookies are asked before they are sent an entry.
    idle: Duration,
    /// So long after the last sign, an answer is doubted. It leaves time for one whole request.
    stale: Duration,
    /// By position in the ensemble.
    members: Vec<Standing>,
}

#[derive(Clone, Default)]
struct Standing {
    /// It is doubted until a reading of the metadata that began after this time.
    doubted: Option<Instant>,
    has_entry: bool,
    /// When it was asked for an entry, until it answers.
    asked_at: Option<Instant>,
    /// It still knew the ledger at some time after this.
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

    /// Notes that a bookie has taken a write of any kind, which may have made the ledger anew.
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

    /// Whether the bookie is to be asked for an entry now. If so, its answer is expected.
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

    /// The bookies that have no entry to be asked for.
    pub(super) fn strangers(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&position| !self.members[position].has_entry)
    }

    /// Doubts every bookie, because the clock has missed some time.
    pub(super) fn doubt_all(&mut self, now: Instant) {
        self.members.iter_mut().for_each(|member| member.doubted = Some(now));
    }

    /// Forgets the bookie at `position`, as another has taken its place.
    pub(super) fn replace(&mut self, position: usize) {
        self.members[position] = Standing::default();
    }
}
