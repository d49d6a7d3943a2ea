//! Shared values, atomic counters and an id generator.
//!
//! Each is one persistent node. [`Shared`] keeps a local copy for values that are read often;
//! [`Atomic`] asks the server each time, for values that are changed often.

mod cell;
mod shared;
mod value;

pub use shared::{Shared, SharedCount, SharedValue, Versioned};
pub use value::Value;
