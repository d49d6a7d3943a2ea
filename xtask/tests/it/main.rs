//! The chores, run as processes.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod cluster;
mod setup;

use std::process::Command;

fn xtask(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    // No test may install anything on the machine.
    command.args(arguments).env_remove("CI").stdin(std::process::Stdio::null());
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}
