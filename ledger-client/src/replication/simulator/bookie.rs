//! A bookie as the protocol sees it.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::{Buf, Bytes};

use crate::BookieError;
use crate::bookie::{AddKind, Answer, Request};

#[derive(Default)]
pub(super) struct Bookie {
    /// Each entry, and whether it is synced.
    entries: BTreeMap<i64, (Bytes, bool)>,
    explicit_lac: Option<Bytes>,
    restarts: u64,
    restarted_at: Option<Instant>,
    /// Whether it has ever been fenced.
    pub(super) is_fenced: bool,
    /// A real bookie forgets that in some restarts, and this one in all.
    knows_fence: bool,
}

impl Bookie {
    pub(super) fn has_synced(&self, entry: i64) -> bool {
        self.entries.get(&entry).is_some_and(|(_, is_synced)| *is_synced)
    }

    pub(super) fn restart(&mut self, now: Instant) {
        (self.restarted_at, self.knows_fence) = (Some(now), false);
        self.entries.retain(|_, (_, is_synced)| *is_synced);
        self.explicit_lac = None;
        self.restarts += 1;
    }

    /// The highest last add confirmed in any entry or explicit record.
    pub(super) fn confirmed(&self) -> i64 {
        let carried = self.entries.values().map(|(stored, _)| (&stored[16..]).get_i64());
        let explicit = self.explicit_lac.iter().map(|body| (&body[8..]).get_i64());
        carried.chain(explicit).max().unwrap_or(-1)
    }

    pub(super) fn serve(&mut self, request: Request) -> Result<Answer, BookieError> {
        let mut answer = Answer {
            connection: self.restarts,
            connected_at: self.restarted_at,
            ..Answer::default()
        };
        match request {
            Request::Add { kind, .. } if self.knows_fence && kind != AddKind::Recovery => {
                return Err(BookieError::Fenced);
            }
            Request::Add { entry, kind, .. } => {
                let is_synced = kind != AddKind::Deferred || self.has_synced(entry.number());
                let stored = [entry.head(), &entry.payload].concat().into();
                self.entries.insert(entry.number(), (stored, is_synced));
            }
            Request::Read { entry } => answer.entries.push(self.read(entry)?),
            Request::FencingRead { entry, .. } => {
                (self.is_fenced, self.knows_fence) = (true, true);
                answer.entries.push(self.read(entry)?);
            }
            Request::BatchRead { first, count, max_bytes } => {
                answer.entries.push(self.read(first)?);
                let mut bytes = answer.entries[0].len();
                let more = (first..).take(count).skip(1).map_while(|id| self.read(id).ok());
                answer.entries.extend(more.take_while(|stored| {
                    bytes += stored.len();
                    bytes <= max_bytes
                }));
            }
            Request::Poll { previous, .. } => {
                self.read(-1)?;
                answer.confirmed = Some(self.confirmed());
                answer
                    .entries
                    .extend(self.read(previous + 1).ok().filter(|_| self.confirmed() > previous));
            }
            Request::ReadLac => {
                answer.explicit_lac = self.explicit_lac.clone();
                answer.entries.extend(self.read(-1).ok());
            }
            Request::WriteLac { body, .. } => self.explicit_lac = Some(body),
            Request::Disks | Request::Connect(_) => return Err(BookieError::Unsupported),
            Request::Force => {
                self.entries.values_mut().for_each(|(_, is_synced)| *is_synced = true)
            }
        }
        Ok(answer)
    }

    fn read(&self, entry: i64) -> Result<Bytes, BookieError> {
        let found =
            if entry == -1 { self.entries.values().last() } else { self.entries.get(&entry) };
        found.map(|(stored, _)| stored.clone()).ok_or(BookieError::Absent)
    }
}
