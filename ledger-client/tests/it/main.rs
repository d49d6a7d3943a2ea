//! The client against real bookies and a real ZooKeeper.

mod admin;
mod advanced;
mod basics;
mod cluster;
mod connections;
mod faults;
mod log;
mod metadata;
mod metrics;
mod recovery;
mod support;
mod tailing;
