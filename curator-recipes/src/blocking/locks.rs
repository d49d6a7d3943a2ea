//! Blocking locks and elections.

use std::ops::Deref;

use super::Curator;
use crate::guard::{self, ExclusiveGuard, Lost};
use crate::leader::{self, Leadership};
use crate::locks::{self, Participant};
use crate::{Deadline, IntoData, Result};

/// A [`Mutex`](locks::Mutex) whose calls block.
#[derive(Clone, Debug)]
pub struct Mutex(locks::Mutex, Curator);

impl Mutex {
    /// See [`Mutex::new`](locks::Mutex::new).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self(locks::Mutex::new(zk.as_async(), path)?, zk.clone()))
    }

    /// See [`Mutex::data`](locks::Mutex::data).
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self(self.0.data(data), self.1)
    }

    /// Waits for the lock, for as long as it takes.
    pub fn lock(&self) -> Result<Guard> {
        self.lock_until(Deadline::Never)
    }

    /// Waits for the lock until `deadline`, which may be a `Duration` from now.
    pub fn lock_until(&self, deadline: impl Into<Deadline>) -> Result<Guard> {
        Ok(Guard(self.1.wait(self.0.lock_until(deadline))?, self.1.clone()))
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub fn try_lock(&self) -> Result<Option<Guard>> {
        Ok(self.1.wait(self.0.try_lock())?.map(|guard| Guard(guard, self.1.clone())))
    }

    /// The holder and the waiters, in their order.
    pub fn participants(&self) -> Result<Vec<Participant>> {
        self.1.wait(self.0.participants())
    }
}

/// A [`LeaderLatch`](leader::LeaderLatch) whose calls block. Releasing its guard ends the term.
#[derive(Clone, Debug)]
pub struct LeaderLatch(leader::LeaderLatch, Curator);

impl LeaderLatch {
    /// See [`LeaderLatch::new`](leader::LeaderLatch::new).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self(leader::LeaderLatch::new(zk.as_async(), path)?, zk.clone()))
    }

    /// See [`LeaderLatch::id`](leader::LeaderLatch::id).
    #[must_use]
    pub fn id(self, id: impl IntoData) -> Self {
        Self(self.0.id(id), self.1)
    }

    /// See [`LeaderLatch::publishing`](leader::LeaderLatch::publishing).
    #[must_use]
    pub fn publishing(self) -> Self {
        Self(self.0.publishing(), self.1)
    }

    /// Joins the election, and waits without a time limit until this candidate leads.
    pub fn lead(&self) -> Result<Guard<Leadership>> {
        self.lead_until(Deadline::Never)
    }

    /// As [`lead`](Self::lead), until `deadline`, which may be a `Duration` from now.
    pub fn lead_until(&self, deadline: impl Into<Deadline>) -> Result<Guard<Leadership>> {
        Ok(Guard(self.1.wait(self.0.lead_until(deadline))?, self.1.clone()))
    }

    /// Leads if there is no other candidate.
    pub fn try_lead(&self) -> Result<Option<Guard<Leadership>>> {
        Ok(self.1.wait(self.0.try_lead())?.map(|term| Guard(term, self.1.clone())))
    }

    /// The present leader, if there is one.
    pub fn leader(&self) -> Result<Option<Participant>> {
        self.1.wait(self.0.leader())
    }

    /// The leader and the other candidates, in their order.
    pub fn participants(&self) -> Result<Vec<Participant>> {
        self.1.wait(self.0.participants())
    }
}

/// A [`Guard`](guard::Guard) whose waits block. It derefs to the async guard for the methods that
/// do not wait: `is_held`, `time_left`, `fencing_token` and `transaction`. Commit such a
/// transaction with [`Curator::commit`].
#[derive(Debug)]
#[must_use = "dropping a guard releases it"]
pub struct Guard<G = ExclusiveGuard>(G, Curator);

impl<G: Deref<Target = guard::Guard> + Into<guard::Guard>> Guard<G> {
    /// Waits until the guard is lost, and says why.
    pub fn lost(&self) -> Lost {
        self.1.wait(self.0.lost())
    }

    /// As [`lost`](Self::lost); `None` if the guard is still held at `deadline`.
    pub fn lost_until(&self, deadline: impl Into<Deadline>) -> Option<Lost> {
        self.1.wait(deadline.into().run(self.0.lost()))
    }

    /// See [`Guard::release`](guard::Guard::release).
    pub fn release(self) -> Result<()> {
        self.1.wait(self.0.into().release())
    }
}

impl Guard<Leadership> {
    /// See [`Leadership::publish`].
    pub fn publish(&self, value: impl IntoData) -> Result<()> {
        self.1.wait(self.0.publish(value))
    }
}

impl<G> Deref for Guard<G> {
    type Target = G;

    fn deref(&self) -> &G {
        &self.0
    }
}
