//! Shared values, atomic counters and an id generator.
//!
//! Each is one persistent node. [`Shared`] keeps a local copy, for values that are read often;
//! [`Atomic`] asks the server each time, for values that are changed often.
//!
//! # Receipts
//!
//! Every write also creates a short-lived receipt node, by which a lost reply is
//! [settled](crate::Transaction::commit_once). Receipts go to `/_receipts` in the namespace or, if
//! an ACL forbids that, to `_receipts` beside the value. `receipts_in` names another place.

mod atomic;
mod cell;
mod ids;
mod shared;
mod value;

pub use atomic::{Atomic, AtomicInteger, AtomicLong, AtomicValue, Change};
pub use ids::IdGenerator;
pub use shared::{Shared, SharedCount, SharedValue};

pub use crate::Versioned;
pub use value::{Integer, Value};
