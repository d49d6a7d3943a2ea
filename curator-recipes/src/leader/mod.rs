//! Leader elections that Rust and Java processes can share.
//!
//! | Recipe | Use it to |
//! |---|---|
//! | [`LeaderLatch`] | wait for a [`Leadership`], or stand in the background as a [`Candidacy`] |
//! | [`LeaderSelector`] | run a future while leading, and queue again afterwards |
//! | [`LeaderObserver`] | follow who leads, without standing |
//!
//! Candidates lead in the order in which they came. An election is a queue as under a
//! [`Mutex`](crate::locks::Mutex), and what [`locks`](crate::locks) says of suspension, expiry,
//! errors and dropped futures holds here too.

mod candidacy;
mod latch;
mod observer;
mod selector;

pub use candidacy::Candidacy;
pub use latch::LeaderLatch;
pub use observer::LeaderObserver;
pub use selector::LeaderSelector;

use std::sync::Arc;

use crate::Result;
use crate::guard::{Guard, guard_wrapper};
pub use crate::locks::Participant;

/// The [`Guard`] of one term as leader.
#[derive(Debug)]
#[must_use = "dropping a leadership resigns it"]
pub struct Leadership(Guard);

guard_wrapper!(exclusive Leadership);

impl Leadership {
    /// Ends the term for everyone who shares it, and waits as [`Guard::release`] does.
    pub async fn resign(&self) -> Result<()> {
        self.0.release_shared().await
    }
}

/// A leadership that ends when this is dropped, whoever else has kept a reference to it.
struct Term(Arc<Leadership>);

impl Term {
    fn new(guard: Guard) -> Self {
        Self(Arc::new(Leadership(guard)))
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
