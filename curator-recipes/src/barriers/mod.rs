//! Barriers, which make processes wait until a condition is met.
//!
//! | Recipe | Processes wait until |
//! |---|---|
//! | [`Barrier`] | any process removes the barrier |
//! | [`CountDownLatch`] | a number of jobs are done |
//! | [`DoubleBarrier`] | enough of them have arrived, and again until all have finished |

mod barrier;
mod countdown;
mod double;

pub use barrier::Barrier;
pub use countdown::CountDownLatch;
pub use double::{DoubleBarrier, Member};
