//! Drivers: the code that talks to the servers on behalf of a [`Client`](crate::Client).
//!
//! The default, [`WireDriver`], suits nearly every program. The other items here are for writing a
//! [`Driver`] of your own.

// This module only gathers public names. Code in this crate imports each from its own module.

#[cfg(feature = "zookeeper-async")]
pub use ::zookeeper_async;

pub use crate::link::{Driver, Link};
pub use crate::request::{Request, Response};
pub use crate::session::{Call, Work};
pub use crate::settings::Settings;
pub use crate::state::Established;
pub use crate::watch::{WatchId, WatchSender};
pub use crate::wire::WireDriver;
#[cfg(feature = "zookeeper-async")]
pub use crate::zookeeper_async::ZooKeeperAsyncDriver;
