//! Leader elections that Rust and Java processes can share.
//!
//! | Recipe | Use it to |
//! |---|---|
//! | [`LeaderLatch`] | wait for a [`Leadership`], or run for election in the background as a [`Candidacy`] |
//! | [`LeaderSelector`] | run a future while leading, and queue again afterwards |
//! | [`LeaderObserver`] | follow who leads, without being a candidate |
//!
//! Candidates lead in the order in which they joined. A *term* is the time for which one candidate
//! leads. An election uses the same queue as a [`Mutex`](crate::locks::Mutex), so what
//! [`locks`](crate::locks) says about suspension, expiry, errors and dropped futures applies here
//! too.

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
