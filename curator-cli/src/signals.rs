//! Signals end the program in good order, unless the command has claimed them.

use std::fs::{self, File};
use std::future::{pending, poll_fn};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::task::Poll;

use parking_lot::Mutex;
use rustix::process::{Signal, getpgrp};
use rustix::termios::tcgetpgrp;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use crate::failure::{Failure, Result};

const FATAL: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

#[derive(Default)]
pub(crate) struct Signals {
    claimant: Mutex<Claimant>,
}

#[derive(Default)]
enum Claimant {
    #[default]
    Nobody,
    All(mpsc::Sender<Signal>),
    Next(oneshot::Sender<Signal>),
    TooLate(Signal),
}

impl Signals {
    /// Catches signals from now on. The future resolves at the first that is not claimed.
    pub(crate) fn listen(&self) -> Result<impl Future<Output = Signal>> {
        let mut streams = Vec::new();
        for number in FATAL {
            if number != Signal::HUP || !under_nohup() {
                streams.push((number, signal(SignalKind::from_raw(number.as_raw()))?));
            }
        }
        Ok(poll_fn(move |cx| {
            for (number, stream) in &mut streams {
                while let Poll::Ready(Some(())) = stream.poll_recv(cx) {
                    if !self.offer(*number) {
                        return Poll::Ready(*number);
                    }
                }
            }
            Poll::Pending
        }))
    }

    /// Takes all signals for as long as the claim lives. It fails if one has come already.
    pub(crate) fn claim_all(&self) -> Result<Claim> {
        let (sender, receiver) = mpsc::channel(FATAL.len());
        self.claim(Claimant::All(sender)).map(|()| Claim { receiver, first: None })
    }

    /// Takes one signal, so that a second still ends the program.
    pub(crate) fn claim_next(&self) -> Result<oneshot::Receiver<Signal>> {
        let (sender, receiver) = oneshot::channel();
        self.claim(Claimant::Next(sender)).map(|()| receiver)
    }

    fn claim(&self, new: Claimant) -> Result {
        let mut claimant = self.claimant.lock();
        if let Claimant::TooLate(signal) = *claimant {
            return Err(Failure::signalled(signal));
        }
        *claimant = new;
        Ok(())
    }

    /// Whether somebody has taken the signal.
    fn offer(&self, signal: Signal) -> bool {
        let mut claimant = self.claimant.lock();
        *claimant = match std::mem::replace(&mut *claimant, Claimant::TooLate(signal)) {
            Claimant::All(sender) if !sender.is_closed() => {
                _ = sender.try_send(signal);
                Claimant::All(sender)
            }
            Claimant::Next(sender) if !sender.is_closed() => {
                _ = sender.send(signal);
                Claimant::Nobody
            }
            _ => return false,
        };
        true
    }
}

/// The signals of a command that has claimed them all.
pub(crate) struct Claim {
    receiver: mpsc::Receiver<Signal>,
    first: Option<Signal>,
}

impl Claim {
    /// Waits for a further signal.
    pub(crate) async fn next(&mut self) -> Signal {
        let Some(signal) = self.receiver.recv().await else { return pending().await };
        self.note(signal);
        signal
    }

    /// Counts a signal that was meant for this process, but has reached another.
    pub(crate) fn note(&mut self, signal: Signal) {
        self.first.get_or_insert(signal);
    }

    /// The first signal, which may have come long ago.
    pub(crate) async fn first(&mut self) -> Signal {
        match self.first {
            Some(signal) => signal,
            None => self.next().await,
        }
    }

    pub(crate) fn has_signal(&self) -> bool {
        self.first.is_some() || !self.receiver.is_empty()
    }
}

/// Dies of SIGINT if that can have come from Ctrl-C. Bash goes on with a script whose command
/// exits instead, whatever the code.
pub(crate) fn die_of_ctrl_c() {
    if File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp())) {
        // Safe code can remove a handler only by exec. Process 1 survives its own signal.
        _ = Command::new("/bin/sh").args(["-c", "kill -INT $$; exit 130"]).exec();
    }
}

/// Whether SIGHUP was ignored from the start. A handler would undo that, for children too.
fn under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    ignored
        .and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}
