//! The recipes against real ZooKeeper servers, and again against the embedded one.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod barriers;
#[cfg(feature = "blocking")]
mod blocking;
mod builders;
mod cache;
mod discovery;
#[cfg(feature = "zookeeper-async")]
mod drivers;
mod ensemble;
mod leader;
mod locks;
mod migrations;
mod nodes;
mod old_servers;
mod partitions;
mod queues;
mod schedule;
mod settings;
mod support;
mod turn;
mod values;
