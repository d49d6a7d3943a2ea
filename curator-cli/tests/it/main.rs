//! Runs `curatorctl` as a process, against real servers.

mod admin;
#[cfg(target_os = "linux")]
mod cron;
mod damage;
mod deployments;
#[cfg(target_os = "linux")]
mod descendants;
mod dev_server;
mod disks;
mod dlogs;
mod ledger_nodes;
mod ledgers;
#[cfg(target_os = "linux")]
mod locks;
mod logs;
mod nodes;
mod runbook;
mod runbooks_bookies;
mod runbooks_zookeeper;
mod search;
mod security;
mod servers;
mod shell;
mod support;
#[cfg(target_os = "linux")]
mod terminal;
mod trees;
mod usage;
