//! A mutex, a leader latch and a cache for programs that have no async runtime.
//!
//! Each is a thin layer over the async recipe of the same name, and gives the same guarantees. The
//! client has a thread of its own, which renews the lease while the holder's thread is busy.
//!
//! ```
//! use curator_recipes::blocking::{Curator, Mutex};
//!
//! # fn send_invoice(_: u32) {}
//! # fn main() -> curator_recipes::Result<()> {
//! # let server = curator_test::ZooKeeper::embedded();
//! # let connect_string = server.connect_string();
//! let zk = Curator::connect(connect_string)?;
//! let guard = Mutex::new(&zk, "/locks/invoice")?.lock()?;
//! for invoice in 0..100 {
//!     // A thread cannot be stopped from outside, so check the guard before each step.
//!     guard.time_left()?;
//!     send_invoice(invoice);
//! }
//! guard.release()
//! # }
//! ```
//!
//! Any other recipe can be run with [`Curator::wait`].

mod cache;
mod locks;

pub use cache::{Cache, CacheEvents};
pub use curator_framework::blocking::Curator;
pub use locks::{Guard, LeaderLatch, Mutex};
