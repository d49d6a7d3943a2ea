//! Locks and semaphores that Rust and Java processes can share.
//!
//! | Recipe | Who may hold | Guard |
//! |---|---|---|
//! | [`Mutex`] | one | [`ExclusiveGuard`] |
//! | [`RwLock`] | one writer, or any readers | [`WriteGuard`], [`Guard`] |
//! | [`Semaphore`] | as many as it has permits | [`Guard`] |
//! | [`SemaphoreMutex`] | one | [`ExclusiveGuard`] |
//! | [`MultiLock`] | as for each of its members | [`MultiGuard`] |
//! | [`KeyedLocks`] | one for each key | [`ExclusiveGuard`] |
//!
//! Each can be taken in three ways: by waiting for as long as it takes, by waiting until a
//! deadline, or without waiting. None is re-entrant, so a task that asks for a lock which it
//! already holds waits for ever.
//!
//! # Suspension and expiry
//! A waiter keeps its place through a broken connection, whatever the client's retry policy and
//! operation timeout are. If its session ends or its node is deleted, it queues again at the back;
//! on a [pinned](crate::Curator::pinned) view the end of the session is an error. For a holder, see
//! [`Guard`].
//!
//! # Errors
//! - [`Timeout`](crate::ErrorKind::Timeout) at the deadline or, for a try, if no server answers
//!   within [five seconds](crate::Curator::brief_deadline).
//! - [`Closed`](crate::ErrorKind::Closed) once the client closes.
//! - [`Unsupported`](crate::ErrorKind::Unsupported) if the path has used up its 2³¹ sequence
//!   numbers, or the driver cannot prove that a session is alive.
//! - The server's refusal, such as [`NoAuth`](crate::ErrorKind::NoAuth).
//!
//! # Cancel safety
//! Dropping any future of this module leaves no node and no watch.

mod contend;
mod key;
mod keyed;
mod multi;
mod mutex;
mod participants;
mod queue;
mod rwlock;
mod semaphore;
mod semaphore_mutex;
mod ticket;

pub(crate) use contend::{Contender, Role};
pub use key::{escape_key, unescape_key};
pub use keyed::KeyedLocks;
pub use multi::{MultiGuard, MultiLock};
pub use mutex::Mutex;
pub(crate) use participants::QueueListing;
pub use participants::{Participant, participants, revoke};
pub use rwlock::{RwLock, WriteGuard};
pub(crate) use semaphore::ChangingLimit;
pub use semaphore::Semaphore;
pub use semaphore_mutex::SemaphoreMutex;

pub use crate::crowd::names::NodeKind;
pub use crate::guard::{ExclusiveGuard, FencingToken, Guard, Lost};
