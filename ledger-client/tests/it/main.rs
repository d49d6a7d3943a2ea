//! The client against real bookies and a real ZooKeeper.

mod acl;
mod admin;
mod advanced;
mod appends;
mod basics;
mod cluster;
mod connections;
mod conventions;
mod copies;
mod dlog;
mod faults;
mod layers;
mod log;
mod metadata;
mod metrics;
mod outages;
mod recovery;
mod round_trips;
#[cfg(all(feature = "tls", feature = "sasl"))]
mod security;
mod support;
mod tailing;
