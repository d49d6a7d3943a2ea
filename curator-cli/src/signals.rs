//! Signals end the program in good order, unless the command has claimed them.

use std::fs;
use std::future::poll_fn;
use std::task::Poll;

use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::failure::Result;

const FATAL: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

#[derive(Default)]
pub(crate) struct Signals {
    claimant: Mutex<Option<mpsc::Sender<Signal>>>,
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
                    match &*self.claimant.lock() {
                        Some(claimant) if !claimant.is_closed() => _ = claimant.try_send(*number),
                        _ => return Poll::Ready(*number),
                    }
                }
            }
            Poll::Pending
        }))
    }

    /// Takes the signals for as long as the receiver lives.
    pub(crate) fn claim(&self) -> mpsc::Receiver<Signal> {
        let (sender, receiver) = mpsc::channel(FATAL.len());
        *self.claimant.lock() = Some(sender);
        receiver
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
