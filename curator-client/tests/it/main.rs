//! The client against real ZooKeeper servers.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod api;
mod calls;
mod closing;
mod codec;
mod dialing;
mod ensemble;
mod java;
mod lease;
mod limits;
mod moves;
mod older;
mod operations;
mod parsing;
mod retries;
#[cfg(any(feature = "tls", feature = "sasl"))]
mod security;
mod sleeper;
mod states;
mod support;
mod telemetry;
mod watches;
