//! Only the foreground process group can use a terminal, so the command's must become that.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, IsTerminal};

use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, getpgrp};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

/// Whether the command should get the terminal from the start. In a pipeline, a pager may need it
/// more, so there the command gets it only when it tries to use it.
pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// The controlling terminal. If it was lent, it is taken back when this is dropped.
pub(super) struct Terminal {
    device: File,
    /// The terminal's modes when it was lent.
    lent: OnceCell<Termios>,
}

impl Terminal {
    pub(super) fn open() -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        // Otherwise using the terminal from the background would stop this process. The launcher
        // has started by now, and does not inherit this.
        SigSet::from(Signal::SIGTTOU).thread_block().ok()?;
        Some(Self { device, lent: OnceCell::new() })
    }

    /// Puts `group` in the foreground, unless we are in the background ourselves.
    pub(super) fn lend(&self, group: Pid) -> bool {
        if tcgetpgrp(&self.device) != Ok(getpgrp()) {
            return false;
        }
        let Ok(modes) = tcgetattr(&self.device) else { return false };
        _ = self.lent.set(modes);
        tcsetpgrp(&self.device, group).is_ok()
    }

    /// Cleans up after a command that was killed, perhaps with echo turned off.
    pub(super) fn restore_modes(&self) {
        if let Some(modes) = self.lent.get() {
            _ = tcsetattr(&self.device, OptionalActions::Now, modes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.lent.get().is_some() {
            _ = tcsetpgrp(&self.device, getpgrp());
        }
    }
}
