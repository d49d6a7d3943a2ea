//! The process that becomes the command, once the supervisor has got everything ready.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{SIGTTOU, SigSet};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process};

use crate::failure::{Exit, Failure, Result};

pub(super) const NAME: &str = "lock-launcher";

/// Starts a launcher. It stops itself, and runs `command` when it is continued.
///
/// On Linux it is killed when the calling *thread* ends.
pub(super) fn spawn(command: &[OsString], stdin: OwnedFd) -> io::Result<Pid> {
    Ok(Pid::from_child(&super::helper(NAME)?.args(command).stdin(stdin).spawn()?))
}

pub(super) fn run(parent: Pid, mut command: impl Iterator<Item = OsString>) -> Result {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let check_parent =
        || (getppid() == Some(parent)).then_some(()).ok_or(Failure::silent(Exit::Lost));
    check_parent()?;
    kill_process(getpid(), Signal::STOP)?;
    check_parent()?;

    // If the supervisor has lent the terminal to an earlier command, it has blocked SIGTTOU. The
    // command must not inherit that.
    SigSet::from(SIGTTOU).thread_unblock().map_err(io::Error::from)?;
    let program = command.next().unwrap_or_default();
    let error = Command::new(&program).args(command).exec();
    let is_path = program.as_encoded_bytes().contains(&b'/');
    let (exit, cause) = match error.kind() {
        io::ErrorKind::NotFound if is_path && Path::new(&program).is_file() => (
            Exit::CannotRun,
            "its interpreter is missing; check its #! line, which must not end in CRLF".into(),
        ),
        io::ErrorKind::NotFound => (Exit::NoSuchProgram, error.to_string()),
        _ => (Exit::CannotRun, error.to_string()),
    };
    Err(Failure::new(exit, format_args!("cannot run {}: {cause}", program.display())))
}
