//! The packets that have reached a simulated process and wait for its code to read them.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::task::Waker;

use bytes::Bytes;

use super::net::{End, Packet};

/// The receiving side of all sockets of one process.
#[derive(Default)]
pub(super) struct Sockets {
    /// Packets that have arrived. `hand_over` moves them to their inboxes once the process's clock
    /// has caught up with their arrival.
    landed: Vec<(End, Packet)>,
    pub(super) open: BTreeMap<End, Inbox>,
    /// Incoming connections that the process has not accepted yet.
    pub(super) callers: VecDeque<End>,
    pub(super) listener: Option<Waker>,
    /// Whether the process has sent or received since this was last cleared.
    pub(super) is_busy: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) is_accepted: bool,
    pub(super) data: VecDeque<Bytes>,
    pub(super) has_ended: bool,
    pub(super) reader: Option<Waker>,
}

impl Sockets {
    pub(super) fn land(&mut self, end: End, packet: Packet) {
        self.landed.push((end, packet));
    }

    pub(super) fn has_landed(&self) -> bool {
        !self.landed.is_empty()
    }

    pub(super) fn hand_over(&mut self) {
        for (end, packet) in mem::take(&mut self.landed) {
            self.is_busy = true;
            if let Packet::Dial = packet {
                self.open.insert(end, Inbox::default());
                self.callers.push_back(end);
                self.listener.take().into_iter().for_each(Waker::wake);
            }
            let Some(inbox) = self.open.get_mut(&end) else { continue };
            match packet {
                Packet::Accepted => inbox.is_accepted = true,
                Packet::Data(bytes) => inbox.data.push_back(bytes),
                Packet::Closed => inbox.has_ended = true,
                Packet::Dial | Packet::Quorum(_) => {}
            }
            inbox.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn count(&self) -> usize {
        self.open.len()
    }
}
