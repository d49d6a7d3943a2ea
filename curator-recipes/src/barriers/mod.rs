//! Barriers that hold processes back until they are lifted, or until enough have arrived.

mod barrier;
mod double;

pub use barrier::Barrier;
pub use double::{DoubleBarrier, Member};
