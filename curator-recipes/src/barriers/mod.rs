//! Barriers that hold processes back until they are lifted, enough have arrived, or enough jobs are
//! done.

mod barrier;
mod countdown;
mod double;

pub use barrier::Barrier;
pub use countdown::CountDownLatch;
pub use double::{DoubleBarrier, Member};
