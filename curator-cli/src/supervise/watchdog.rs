//! A process that kills the command's group when its parent dies, or stops renewing a deadline.
//!
//! The parent writes each deadline to a pipe, as a line of milliseconds on the system's clock.

use std::io::{self, Write};
use std::process::{ChildStdin, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::time::{ClockId, clock_gettime};

use crate::failure::Result;

pub(super) const NAME: &str = "lock-watchdog";

/// The line that sends the watchdog home. The group's id may be somebody else's by then.
const DISMISSAL: &str = "done";

/// Timers stand still while the machine sleeps, so the clock is read at least this often.
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// A clock that all processes share, and that runs on while the machine sleeps, as a lease's does.
fn now() -> Duration {
    #[cfg(target_os = "linux")]
    const CLOCK: ClockId = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: ClockId = ClockId::Monotonic;
    clock_gettime(CLOCK).try_into().expect("a monotonic clock is not negative")
}

/// Dropping this without [`dismiss`](Self::dismiss) kills the group.
pub(super) struct Watchdog {
    pipe: ChildStdin,
    deadline: Option<Duration>,
}

impl Watchdog {
    pub(super) fn spawn(group: Pid) -> Result<Self> {
        let mut command = super::helper(NAME, group)?;
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let pipe = command.spawn()?.stdin.take().expect("stdin is piped");
        // A watchdog that does not read must not hold up the supervisor as well.
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self { pipe, deadline: None })
    }

    /// Lets the group live for `time` more, and says whether the watchdog is still on duty.
    ///
    /// The clock is read before `time`, so a pause in between cannot push the deadline out.
    pub(super) fn allow(&mut self, time: impl FnOnce() -> Duration) -> bool {
        let deadline = now() + time();
        let is_sent = self.send(&deadline.as_millis().to_string());
        self.deadline.replace(deadline).is_none_or(|earlier| now() < earlier) && is_sent
    }

    pub(super) fn dismiss(&mut self) {
        self.send(DISMISSAL);
    }

    fn send(&mut self, line: &str) -> bool {
        self.pipe.write_all(format!("{line}\n").as_bytes()).is_ok()
    }
}

pub(super) fn run(group: Pid) -> Result {
    // A service manager sends SIGTERM to every process of a service.
    SigSet::all().thread_block().map_err(io::Error::from)?;
    let (sender, lines) = mpsc::channel();
    let mut deadline = Duration::MAX;
    thread::spawn(move || {
        io::stdin().lines().map_while(io::Result::ok).try_for_each(|line| sender.send(line))
    });
    loop {
        match lines.recv_timeout(deadline.saturating_sub(now()).min(LONGEST_NAP)) {
            Ok(line) if line == DISMISSAL => return Ok(()),
            Ok(line) => deadline = Duration::from_millis(line.parse().unwrap_or_default()),
            Err(RecvTimeoutError::Timeout) if now() < deadline => {}
            Err(_) => return Ok(kill_process_group(group, Signal::KILL)?),
        }
    }
}
