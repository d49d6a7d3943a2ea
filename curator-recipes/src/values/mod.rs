//! Shared values, atomic counters and an id generator.
//!
//! Each is stored in one persistent node. [`Shared`] keeps a local copy, which suits values that
//! are read often. [`Atomic`] asks the server each time, which suits values that are changed often.
//!
//! # Receipts
//!
//! Every write also raises the version of a *write slot*, a node that belongs to this client. If
//! the reply to the write is lost, the slot's version shows [whether the write was
//! applied](crate::Transaction::commit_once).
//!
//! Slots are kept in `/_receipts` in the namespace. If an ACL or a quota forbids that, the client
//! tries a `_receipts` folder further down the value's path. `receipts_in` names another folder. If
//! the client can make no slot at all, writes still work, but after a lost reply their outcome is
//! unknown.

mod atomic;
mod ids;
mod node;
mod permit_limit;
mod shared;
mod sums;
mod updater;
mod value;

pub use atomic::{Atomic, AtomicInteger, AtomicLong, AtomicValue};
pub use ids::IdGenerator;
pub use shared::{Shared, SharedCount, SharedValue};
pub use updater::Change;
pub use value::{Integer, Value};
