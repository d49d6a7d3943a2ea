//! Shared values, atomic counters and an id generator.
//!
//! Each is one persistent node. [`Shared`] keeps a local copy, for values that are read often;
//! [`Atomic`] asks the server each time, for values that are changed often.
//!
//! # Receipts
//!
//! Every write also steps a receipt, a node of the client's own by which a lost reply is
//! [settled](crate::Transaction::commit_once). Receipts go to `/_receipts` in the namespace or, if
//! an ACL or a quota forbids that, further down towards the value. `receipts_in` names another
//! place. Where the client can make none, a write works all the same, but the outcome of a lost
//! reply is unknown.

mod atomic;
mod cell;
mod ids;
mod shared;
mod sums;
mod value;

pub use atomic::{Atomic, AtomicInteger, AtomicLong, AtomicValue, Change};
pub use ids::IdGenerator;
pub use shared::{Shared, SharedCount, SharedValue};

pub use crate::Versioned;
pub use value::{Integer, Value};
