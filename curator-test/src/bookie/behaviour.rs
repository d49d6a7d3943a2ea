use std::time::Duration;

/// The settings that change a bookie's answers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Behaviour {
    pub(crate) read_only: bool,
    /// If a frame with its length prefix is longer than this, the bookie closes the connection.
    pub(crate) max_frame: usize,
    /// Without a queue, adds are answered at once and never refused as too many.
    pub(crate) adds: Option<Queue>,
    pub(crate) reads: Option<Queue>,
}

/// Models one worker thread of a bookie, which handles the requests of all connections in turn.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Queue {
    /// How many requests may wait. The answer to others is "too many requests".
    pub(crate) capacity: u32,
    /// How long one request takes.
    pub(crate) each: Duration,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self { read_only: false, max_frame: 5 << 20, adds: None, reads: None }
    }
}
