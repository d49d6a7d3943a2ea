//! The limits and timers of a client. [`LedgerClientBuilder`](crate::LedgerClientBuilder)
//! documents them.

use std::time::Duration;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) request_timeout: Duration,
    pub(crate) operation_timeout: Duration,
    pub(crate) publish_delay: Option<Duration>,
    pub(crate) max_pending_bytes: usize,
    pub(crate) max_backlog_bytes: usize,
    pub(crate) read_ahead_bytes: usize,
    pub(crate) max_frame_size: usize,
    pub(crate) batch_reads: bool,
}

impl Settings {
    /// Room in a frame for all that any request or reply wraps around a payload.
    pub(crate) const FRAME_OVERHEAD: usize = 1024;

    pub(crate) fn check(&self) -> Result<()> {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        let timeouts = Duration::from_millis(1)..=DAY;
        let problem = if !timeouts.contains(&self.request_timeout) {
            "request_timeout must be between 1 ms and a day"
        } else if !timeouts.contains(&self.operation_timeout) {
            "operation_timeout must be between 1 ms and a day"
        } else if self.publish_delay > Some(DAY) {
            "publish_delay must be at most a day"
        } else if self.max_pending_bytes == 0 || self.read_ahead_bytes == 0 {
            "max_pending_bytes and read_ahead_bytes must be above 0"
        } else if !(2 * Self::FRAME_OVERHEAD..=1 << 30).contains(&self.max_frame_size) {
            "max_frame_size must be between 2 KiB and 1 GiB"
        } else {
            return Ok(());
        };
        Err(Error::InvalidArgument(problem.into()))
    }

    /// How long an operation waits for something that it can do without, such as a copy beyond the
    /// ack quorum. It is 1 s by default.
    pub(crate) fn patience(&self) -> Duration {
        self.request_timeout.min(self.operation_timeout) / 10
    }

    pub(crate) fn max_entry_size(&self) -> usize {
        self.max_frame_size - Self::FRAME_OVERHEAD
    }

    /// Stock Pulsar's frames are 10 KiB larger than the default. What it has stored must be
    /// readable, though we write nothing that a stock bookie would refuse.
    pub(crate) fn max_reply_size(&self) -> usize {
        self.max_frame_size + (10 << 10) + Self::FRAME_OVERHEAD
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            request_timeout: Duration::from_secs(10),
            // Room to find two bookies silent, one after the other, and to replace both.
            operation_timeout: Duration::from_secs(30),
            publish_delay: Some(Duration::from_millis(20)),
            max_pending_bytes: 16 << 20,
            max_backlog_bytes: 64 << 20,
            read_ahead_bytes: 8 << 20,
            max_frame_size: 5 << 20,
            batch_reads: true,
        }
    }
}
