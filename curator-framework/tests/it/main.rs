//! The framework against real ZooKeeper servers.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

#[macro_use]
mod support;

mod batches;
mod cancellation;
mod create;
mod delete;
#[cfg(feature = "zookeeper-async")]
mod drivers;
mod ensemble;
mod late_writes;
mod lifecycle;
mod listeners;
mod lost_replies;
mod model;
mod once;
mod outages;
mod read_write;
mod schemas;
mod slots;
mod transactions;
mod typed;
mod walks;
