//! Tests against the Java clients. Each module drives a program in `tests/java`.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod chaos;
mod discovery;
mod dlog;
mod framework;
mod ledger;
mod locks;
mod migrations;
mod queues;
mod sim;
mod smoke;
mod values;
