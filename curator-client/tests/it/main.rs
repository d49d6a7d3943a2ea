//! The client against real ZooKeeper servers.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod codec;
mod operations;
mod support;
