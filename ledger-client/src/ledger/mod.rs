//! The handles that users hold, and the driver that runs the state machines for them.

pub(crate) mod acknowledged;
pub(crate) mod builder;
pub(crate) mod client;
pub(crate) mod cluster;
mod copies;
pub(crate) mod create;
pub(crate) mod driver;
pub(crate) mod open;
pub(crate) mod placement;
#[cfg(test)]
mod pool_tests;
pub(crate) mod reader;
pub(crate) mod writer;
