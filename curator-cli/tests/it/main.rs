//! Runs `curatorctl` as a process, against real servers.

mod admin;
#[cfg(target_os = "linux")]
mod descendants;
mod dev_server;
mod ledgers;
#[cfg(target_os = "linux")]
mod locks;
mod logs;
mod nodes;
mod security;
mod support;
#[cfg(target_os = "linux")]
mod terminal;
mod usage;
