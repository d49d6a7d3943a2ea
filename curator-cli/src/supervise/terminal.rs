//! Lends the terminal to the command. Only the foreground process group can use a terminal, and the
//! command has a group of its own.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, IsTerminal};

use nix::sys::signal::{SigSet, Signal};
use rustix::io::Errno;
use rustix::process::{Pid, getpgrp, test_kill_process_group};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

/// Whether the command should get the terminal from the start. In a pipeline a pager may need the
/// terminal, so there the command gets it only when it tries to use it.
pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// The controlling terminal.
pub(super) struct Terminal {
    device: File,
    /// The command's group.
    borrower: Pid,
    /// The terminal's modes when it was first lent.
    modes: OnceCell<Termios>,
}

impl Terminal {
    pub(super) fn open(borrower: Pid) -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        // Otherwise this thread could not use the terminal from the background. The launcher
        // undoes this for the command.
        SigSet::from(Signal::SIGTTOU).thread_block().ok()?;
        Some(Self { device, borrower, modes: OnceCell::new() })
    }

    /// Puts the command in the foreground, unless we are in the background ourselves.
    pub(super) fn lend(&self) -> bool {
        if !self.is_ours() {
            return false;
        }
        let Ok(modes) = tcgetattr(&self.device) else { return false };
        _ = self.modes.set(modes);
        tcsetpgrp(&self.device, self.borrower).is_ok()
    }

    /// Whether the command still has the terminal, or has passed it to a group that no longer
    /// exists. If the user's shell has taken the terminal meanwhile, we must leave it there,
    /// because the shell would exit if it lost the terminal.
    pub(super) fn is_lent(&self) -> bool {
        self.modes.get().is_some()
            && tcgetpgrp(&self.device).is_ok_and(|owner| {
                owner == self.borrower || test_kill_process_group(owner) == Err(Errno::SRCH)
            })
    }

    /// Takes the terminal back from the command. Returns whether our own group is in the foreground
    /// now.
    pub(super) fn take_back(&self) -> bool {
        if self.is_lent() {
            _ = tcsetpgrp(&self.device, getpgrp());
        }
        self.is_ours()
    }

    /// Restores the terminal's modes after a command that was killed, which may have left echo
    /// turned off.
    pub(super) fn restore_modes(&self) {
        if let Some(modes) = self.modes.get().filter(|_| self.is_lent()) {
            _ = tcsetattr(&self.device, OptionalActions::Now, modes);
        }
    }

    fn is_ours(&self) -> bool {
        tcgetpgrp(&self.device) == Ok(getpgrp())
    }
}
