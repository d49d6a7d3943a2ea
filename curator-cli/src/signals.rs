//! Handles the signals that ask the program to end.
//!
//! By default such a signal stops the command, closes the sessions and exits. A command that must
//! finish some work first can *claim* the next signal, or all signals, and then receives them
//! itself.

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

/// Who receives the next signal.
#[derive(Default)]
enum Claimant {
    #[default]
    Nobody,
    All(mpsc::Sender<Signal>),
    Next(oneshot::Sender<Signal>),
    /// This signal was not claimed, so the program is already ending.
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

    /// Claims all signals for as long as the result lives. Fails if an unclaimed signal has already
    /// arrived.
    pub(crate) fn claim_all(&self) -> Result<Claim> {
        let (sender, receiver) = mpsc::channel(FATAL.len());
        self.claim(Claimant::All(sender)).map(|()| Claim { receiver, first: None })
    }

    /// Claims only the next signal, so that a second signal still ends the program.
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

    /// Gives the signal to the command, if the command has claimed it. Returns whether it had.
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

    /// Records a signal as received, although it was delivered to the child process instead.
    pub(crate) fn note(&mut self, signal: Signal) {
        self.first.get_or_insert(signal);
    }

    /// Returns the first signal that was received, or waits for one.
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

/// Ends this process with SIGINT if it is in the terminal's foreground, where the signal may have
/// come from Ctrl-C. Bash stops a script only if its command was killed by SIGINT, and not if the
/// command exits with code 130.
pub(crate) fn die_of_ctrl_c() {
    if File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp())) {
        // Without `unsafe`, only exec can remove our signal handler. The `exit` is for process 1 of
        // a container, which its own signal does not kill.
        _ = Command::new("/bin/sh").args(["-c", "kill -INT $$; exit 130"]).exec();
    }
}

/// Whether SIGHUP was ignored when this process started, as under `nohup`. Installing a handler
/// would undo that, both here and in child processes.
fn under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    ignored
        .and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}
