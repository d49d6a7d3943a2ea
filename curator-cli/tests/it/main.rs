//! Runs `curatorctl` as a process, against real servers.

mod support;
mod usage;
