//! A process that kills the command's group when its parent dies, or stops renewing a deadline.
//!
//! The parent writes each deadline to a pipe, as a line of milliseconds on the system's clock.

use std::io::{self, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::time::{ClockId, clock_gettime};

use crate::failure::Result;

pub(super) const NAME: &str = "lock-watchdog";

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
    process: Child,
    pipe: ChildStdin,
    deadline: Option<Duration>,
}

impl Watchdog {
    pub(super) fn spawn(group: Pid) -> Result<Self> {
        let mut command = super::helper(NAME, group)?;
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut process = command.spawn()?;
        let pipe = process.stdin.take().expect("stdin is piped");
        // A watchdog that does not read must not hold up the supervisor as well.
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self { process, pipe, deadline: None })
    }

    /// Lets the group live for `time` more, and says whether the watchdog is still on duty.
    ///
    /// The clock is read before `time`, so a pause in between cannot push the deadline out.
    pub(super) fn allow(&mut self, time: impl FnOnce() -> Duration) -> bool {
        let deadline = now() + time();
        let is_sent = self.pipe.write_all(format!("{}\n", deadline.as_millis()).as_bytes()).is_ok();
        self.deadline.replace(deadline).is_none_or(|earlier| now() < earlier) && is_sent
    }

    /// Ends the watchdog, as the group's id may soon be somebody else's, and leaves no zombie.
    pub(super) fn dismiss(mut self) {
        // One that has ended early is reaped already, and its id must not be signalled.
        if matches!(self.process.try_wait(), Ok(None)) && self.process.kill().is_ok() {
            _ = self.process.wait();
        }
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
            Ok(line) => deadline = Duration::from_millis(line.parse().unwrap_or_default()),
            Err(RecvTimeoutError::Timeout) if now() < deadline => {}
            Err(_) => return Ok(kill_process_group(group, Signal::KILL)?),
        }
    }
}
