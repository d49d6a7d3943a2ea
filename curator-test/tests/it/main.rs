//! Every control of the test bed, shown on real servers and on the embedded one.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

#[cfg(feature = "proptest")]
mod bookie_fidelity;
mod bookies;
mod conventions;
mod embedded;
mod ensemble;
#[cfg(feature = "proptest")]
mod fidelity;
mod orphans;
mod proxy;
mod server;
#[cfg(feature = "sim")]
mod sim;
mod wait;
