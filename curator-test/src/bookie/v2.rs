//! Version 2 of the bookie protocol: fixed fields behind a version, an opcode and flags.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;

use super::call::{Backend, Call, Route};
use super::store::{AddMode, Refusal, numbers};
use super::v3::Auth;

const VERSION: u8 = 2;

const ADD: u8 = 1;
const READ: u8 = 2;
const AUTH: u8 = 3;
const BATCH_READ: u8 = 7;

const FENCE: u16 = 1;
const RECOVERY: u16 = 2;
const URGENT: u16 = 4;

const KEY_LENGTH: usize = 20;
/// The default of `maxBatchReadSize`.
const MAX_BATCH_BYTES: usize = 5 << 20;

pub(super) struct Request {
    version: u8,
    opcode: u8,
    flags: u16,
    ledger: i64,
    entry: i64,
    key: Bytes,
    kind: Kind,
}

enum Kind {
    Add(Bytes),
    Read,
    Batch { id: i64, count: usize, max_bytes: usize },
    Auth,
}

impl Request {
    /// `None` for a frame that cannot be decoded. The bookie then closes the connection.
    pub(super) fn decode(mut frame: Bytes) -> Option<Self> {
        let (version, opcode) = (frame.try_get_u8().ok()?, frame.try_get_u8().ok()?);
        let flags = frame.try_get_u16().ok()?;
        let take_key =
            |frame: &mut Bytes| (frame.len() >= KEY_LENGTH).then(|| frame.split_to(KEY_LENGTH));
        let (key, [ledger, entry], kind) = match opcode {
            ADD => (take_key(&mut frame)?, numbers(&frame).ok()?, Kind::Add(frame)),
            READ | BATCH_READ => {
                let place = [frame.try_get_i64().ok()?, frame.try_get_i64().ok()?];
                let kind = if opcode == READ { Kind::Read } else { batch(&mut frame)? };
                (if flags & FENCE == 0 { Bytes::new() } else { take_key(&mut frame)? }, place, kind)
            }
            AUTH => (Bytes::new(), [-1; 2], Kind::Auth),
            _ => return None,
        };
        Some(Self { version, opcode, flags, ledger, entry, key, kind })
    }

    /// Carries the request out, and returns the entries for the reply.
    fn run(&self, backend: Backend) -> Result<Vec<Bytes>, Refusal> {
        let has = |flag| self.flags & flag != 0;
        if self.version > VERSION {
            return Err(Refusal::BadVersion);
        }
        if let Kind::Add(entry) = &self.kind {
            backend.check_writable(has(URGENT))?;
            let mode = if has(RECOVERY) { AddMode::Recovery } else { AddMode::Synced };
            return backend.store.add(&self.key, entry.clone(), mode).map(|()| Vec::new());
        }
        if has(FENCE) {
            backend.store.fence(self.ledger, &self.key)?;
        }
        match self.kind {
            Kind::Batch { count, max_bytes, .. } => {
                backend.store.read_batch(self.ledger, self.entry, count, max_bytes)
            }
            _ => Ok(vec![backend.store.read(self.ledger, self.entry)?]),
        }
    }
}

fn batch(frame: &mut Bytes) -> Option<Kind> {
    let (id, count) = (frame.try_get_i64().ok()?, frame.try_get_i32().ok()?);
    let count = usize::try_from(count).ok().filter(|&count| count > 0).unwrap_or(usize::MAX);
    let max_bytes = usize::try_from(frame.try_get_i64().ok()?).unwrap_or(0);
    Some(Kind::Batch { id, count, max_bytes: max_bytes.min(MAX_BATCH_BYTES) })
}

impl Call for Request {
    fn route(&self) -> Route {
        match self.kind {
            Kind::Add(_) if self.flags & URGENT == 0 => Route::Adds,
            Kind::Read | Kind::Batch { .. } if self.flags & (URGENT | FENCE) == 0 => Route::Reads,
            _ => Route::Direct,
        }
    }

    fn answer(self: Box<Self>, bookie: Result<Backend, Refusal>, out: &mut BytesMut) {
        out.put_slice(&[self.version, self.opcode, 0, 0]);
        if let Kind::Auth = self.kind {
            return out.put_slice(&Auth::not_needed().encode_to_vec());
        }
        let result = bookie.and_then(|backend| self.run(backend));
        out.put_i32(result.as_ref().map_or_else(|&refusal| status(refusal), |_| 0));
        out.put_i64(self.ledger);
        out.put_i64(self.entry);
        if let Kind::Batch { id, .. } = self.kind {
            out.put_i64(id);
        }
        for entry in result.unwrap_or_default() {
            if self.opcode == BATCH_READ {
                out.put_u32(entry.len() as u32);
            }
            out.put_slice(&entry);
        }
    }
}

fn status(refusal: Refusal) -> i32 {
    match refusal {
        Refusal::NoLedger => 1,
        Refusal::NoEntry => 2,
        Refusal::BadRequest => 100,
        // The others are those of v3, counted from 101 instead of 501.
        other => other as i32 - 400,
    }
}
