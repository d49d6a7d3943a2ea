//! Every control of the test bed, shown on real servers.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod bookies;
mod ensemble;
mod orphans;
mod proxy;
mod server;
