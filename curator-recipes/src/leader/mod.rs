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
mod leadership;
mod observer;
mod selector;

pub use candidacy::Candidacy;
pub use latch::LeaderLatch;
pub use leadership::Leadership;
use leadership::Term;
pub use observer::LeaderObserver;
pub use selector::LeaderSelector;

pub use crate::locks::Participant;
