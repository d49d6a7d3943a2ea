//! Locks, elections, caches, queues and discovery on ZooKeeper, compatible with Apache Curator.
//!
//! Every recipe uses Java Curator's znode layout, so Rust and Java processes can share one. The
//! framework's API is re-exported, so this is the only crate that a program needs.

pub mod barriers;
#[cfg(feature = "blocking")]
pub mod blocking;
pub mod cache;
mod crowd;
pub mod discovery;
pub mod guard;
pub mod leader;
pub mod locks;
pub mod migrations;
pub mod nodes;
mod outage;
pub mod partitions;
pub mod queues;
pub mod schedule;
pub mod settings;
pub mod values;

pub use curator_framework::*;
