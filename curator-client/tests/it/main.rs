//! The client against real ZooKeeper servers.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod codec;
mod operations;
#[cfg(any(feature = "tls", feature = "sasl"))]
mod security;
mod support;
