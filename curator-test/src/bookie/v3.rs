//! Version 3 of the bookie protocol: protocol buffers with a transaction id.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use prost::Message;

use super::call::{Backend, Call, NO_AUTH_PLUGIN, Route};
use super::listing;
use super::store::{AddMode, BookieStore, LAST, Refusal};

const VERSION: i32 = 3;

const READ: i32 = 1;
const ADD: i32 = 2;
const AUTH: i32 = 5;
const WRITE_LAC: i32 = 6;
const READ_LAC: i32 = 7;
const DISKS: i32 = 8;
const START_TLS: i32 = 9;
const FORCE: i32 = 10;
const LIST: i32 = 11;

const FENCE: Option<i32> = Some(1);
const PIGGYBACK: Option<i32> = Some(2);
const RECOVERY: Option<i32> = Some(1);
const DEFERRED_SYNC: i32 = 1;

/// The size of the disk that the bookie reports. Half of it is always free.
const DISK_BYTES: i64 = 1 << 36;

#[derive(Clone, Copy, Message)]
struct Header {
    #[prost(int32, required, tag = "1")]
    version: i32,
    #[prost(int32, required, tag = "2")]
    operation: i32,
    #[prost(uint64, required, tag = "3")]
    id: u64,
    #[prost(uint32, optional, tag = "4")]
    priority: Option<u32>,
}

#[derive(Message)]
pub(super) struct Request {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(message, optional, tag = "100")]
    read: Option<Read>,
    #[prost(message, optional, tag = "101")]
    add: Option<Write>,
    #[prost(message, optional, tag = "103")]
    write_lac: Option<Write>,
    #[prost(message, optional, tag = "104")]
    read_lac: Option<Number>,
    #[prost(message, optional, tag = "105")]
    disks: Option<Number>,
    #[prost(message, optional, tag = "107")]
    force: Option<Number>,
    #[prost(message, optional, tag = "108")]
    list: Option<Number>,
}

#[derive(Message)]
struct Read {
    #[prost(int64, tag = "1")]
    ledger: i64,
    #[prost(int64, tag = "2")]
    entry: i64,
    #[prost(bytes = "bytes", optional, tag = "3")]
    key: Option<Bytes>,
    #[prost(int64, optional, tag = "4")]
    previous: Option<i64>,
    #[prost(int64, optional, tag = "5")]
    wait_millis: Option<i64>,
    #[prost(int32, optional, tag = "100")]
    flag: Option<i32>,
}

/// An add, or an explicit confirmation, which has the first four fields.
#[derive(Message)]
struct Write {
    #[prost(int64, tag = "1")]
    ledger: i64,
    #[prost(int64, tag = "2")]
    entry: i64,
    #[prost(bytes = "bytes", tag = "3")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    body: Bytes,
    #[prost(int32, tag = "5")]
    write_flags: i32,
    #[prost(int32, optional, tag = "100")]
    flag: Option<i32>,
}

/// A ledger's id, or the bits that say which sizes of the disk are wanted.
#[derive(Message)]
struct Number {
    #[prost(int64, required, tag = "1")]
    value: i64,
}

#[derive(Message)]
pub(super) struct Response {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(int32, required, tag = "2")]
    pub(super) status: i32,
    #[prost(message, optional, tag = "100")]
    read: Option<Numbers>,
    #[prost(message, optional, tag = "101")]
    add: Option<Numbers>,
    #[prost(message, optional, tag = "102")]
    auth: Option<Auth>,
    #[prost(message, optional, tag = "103")]
    write_lac: Option<Numbers>,
    #[prost(message, optional, tag = "104")]
    read_lac: Option<Bodies>,
    #[prost(message, optional, tag = "105")]
    disks: Option<Disks>,
    #[prost(message, optional, tag = "107")]
    force: Option<Numbers>,
    #[prost(message, optional, tag = "108")]
    pub(super) list: Option<Bodies>,
}

/// The reply to a read. The replies to a write and to a force use only its first fields.
#[derive(Message)]
struct Numbers {
    #[prost(int32, required, tag = "1")]
    status: i32,
    #[prost(int64, required, tag = "2")]
    ledger: i64,
    #[prost(int64, optional, tag = "3")]
    entry: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    body: Option<Bytes>,
    #[prost(int64, optional, tag = "5")]
    confirmed: Option<i64>,
}

/// The reply to `READ_LAC`, with the explicit confirmation and the last entry. Also the reply to
/// `LIST`, with the listing in `first`.
#[derive(Message)]
pub(super) struct Bodies {
    #[prost(int32, required, tag = "1")]
    status: i32,
    #[prost(int64, required, tag = "2")]
    ledger: i64,
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub(super) first: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    second: Option<Bytes>,
}

#[derive(Message)]
struct Disks {
    #[prost(int32, required, tag = "1")]
    status: i32,
    #[prost(int64, optional, tag = "2")]
    total: Option<i64>,
    #[prost(int64, optional, tag = "3")]
    free: Option<i64>,
}

#[derive(Message)]
pub(super) struct Auth {
    #[prost(string, required, tag = "1")]
    plugin: String,
    #[prost(bytes = "vec", required, tag = "2")]
    payload: Vec<u8>,
}

impl Auth {
    pub(super) fn not_needed() -> Self {
        Self { plugin: NO_AUTH_PLUGIN.into(), payload: Vec::new() }
    }
}

impl Request {
    /// `None` if the frame is not of this version.
    pub(super) fn parse(frame: Bytes) -> Option<Self> {
        Self::decode(frame).ok().filter(|request| request.header.operation != 0)
    }

    pub(super) fn list(ledger: i64) -> Self {
        let header = Header { version: VERSION, operation: LIST, id: 0, priority: None };
        Self { header, list: Some(Number { value: ledger }), ..Self::default() }
    }

    fn is_urgent(&self) -> bool {
        self.header.priority > Some(0)
    }
}

impl Call for Request {
    fn route(&self) -> Route {
        match (self.header.operation, &self.read) {
            (READ, Some(Read { flag: FENCE, .. })) => Route::Direct,
            (READ, &Some(Read { ledger, previous: Some(previous), wait_millis, .. })) => {
                let wait = Duration::from_millis(wait_millis.unwrap_or(0).try_into().unwrap_or(0));
                Route::Poll { ledger, previous, wait }
            }
            (READ, _) if !self.is_urgent() => Route::Reads,
            (ADD | FORCE, _) if !self.is_urgent() => Route::Adds,
            _ => Route::Direct,
        }
    }

    fn answer(self: Box<Self>, bookie: Result<Backend, Refusal>, out: &mut BytesMut) {
        let is_urgent = self.is_urgent();
        let Self { header, read, add, write_lac, read_lac, disks, force, list } = *self;
        let bookie = if header.version == VERSION { bookie } else { Err(Refusal::BadVersion) };
        let mut response = Response {
            header: Header { version: VERSION, priority: None, ..header },
            ..Response::default()
        };
        let number = |field: Option<Number>| field.unwrap_or_default().value;
        let outcome = |result, ledger, entry| Numbers {
            status: status(result),
            ledger,
            entry,
            ..Numbers::default()
        };

        response.status = match header.operation {
            READ => {
                let read = read.unwrap_or_default();
                let mut reply = outcome(Ok(()), read.ledger, Some(read.entry));
                reply.status =
                    status(bookie.and_then(|backend| read.run(backend.store, &mut reply)));
                response.read.insert(reply).status
            }
            ADD => {
                let add = add.unwrap_or_default();
                let mode = add.mode();
                let result = bookie.and_then(|backend| {
                    backend.check_writable(is_urgent)?;
                    backend.store.add(&add.key, add.body, mode)
                });
                response.add.insert(outcome(result, add.ledger, Some(add.entry))).status
            }
            WRITE_LAC => {
                let write = write_lac.unwrap_or_default();
                let result = bookie.and_then(|backend| {
                    backend.check_writable(false)?;
                    backend.store.confirm(&write.key, write.body)
                });
                response.write_lac.insert(outcome(result, write.ledger, None)).status
            }
            FORCE => {
                let ledger = number(force);
                let result = bookie.map(|backend| backend.store.force(ledger));
                response.force.insert(outcome(result, ledger, None)).status
            }
            READ_LAC => {
                let mut reply = Bodies { ledger: number(read_lac), ..Bodies::default() };
                reply.status =
                    status(bookie.and_then(|backend| read_confirmation(backend.store, &mut reply)));
                response.read_lac.insert(reply).status
            }
            LIST => {
                let ledger = number(list);
                let listed =
                    bookie.and_then(|backend| backend.store.entries(ledger).map(listing::encode));
                let first = listed.as_ref().ok().cloned();
                response
                    .list
                    .insert(Bodies {
                        status: status(listed.map(drop)),
                        ledger,
                        first,
                        second: None,
                    })
                    .status
            }
            DISKS => {
                let wanted = number(disks);
                let [total, free] = [(1, DISK_BYTES), (2, DISK_BYTES / 2)]
                    .map(|(bit, bytes)| (wanted & bit != 0).then_some(bytes));
                response
                    .disks
                    .insert(Disks { status: status(bookie.map(drop)), total, free })
                    .status
            }
            AUTH => {
                (response.header, response.auth) = (header, Some(Auth::not_needed()));
                0
            }
            START_TLS => Refusal::BadRequest as i32,
            _ => {
                response.header = header;
                Refusal::BadRequest as i32
            }
        };
        response.encode(out).expect("the buffer grows as needed");
    }
}

impl Read {
    fn run(&self, store: &mut BookieStore, reply: &mut Numbers) -> Result<(), Refusal> {
        let Self { ledger, entry, .. } = *self;
        if self.flag != FENCE && self.previous.is_some() && self.wait_millis.is_some() {
            // A real bookie registers the long poll before it checks anything else, and that step
            // fails for an unknown ledger.
            store.entries(ledger).map(drop)?;
        }
        match (self.flag, self.previous) {
            (FENCE, _) => {
                store.fence(ledger, self.key.as_ref().ok_or(Refusal::Unauthorized)?)?;
                reply.body = Some(store.read(ledger, entry)?);
            }
            (PIGGYBACK, Some(_)) if entry != LAST => return Err(Refusal::BadRequest),
            (PIGGYBACK, Some(previous)) => {
                let (confirmed, next) = store.poll(ledger, previous)?;
                reply.confirmed = Some(confirmed);
                if next.is_some() {
                    (reply.entry, reply.body) = (Some(previous + 1), next);
                }
            }
            _ => {
                reply.body = Some(store.read(ledger, entry)?);
                reply.confirmed = Some(store.confirmed(ledger)?);
            }
        }
        Ok(())
    }
}

impl Write {
    fn mode(&self) -> AddMode {
        if self.flag == RECOVERY {
            AddMode::Recovery
        } else if self.write_flags & DEFERRED_SYNC != 0 {
            AddMode::Deferred
        } else {
            AddMode::Synced
        }
    }
}

fn read_confirmation(store: &BookieStore, reply: &mut Bodies) -> Result<(), Refusal> {
    reply.first = store.explicit_lac(reply.ledger);
    reply.second = store.read(reply.ledger, LAST).ok();
    match (&reply.first, &reply.second) {
        (None, None) => Err(Refusal::NoEntry),
        // If a real bookie has a confirmation but no entry, it reports an I/O error. It still sends
        // the confirmation.
        (Some(_), None) => Err(Refusal::Io),
        (_, Some(_)) => Ok(()),
    }
}

fn status(result: Result<(), Refusal>) -> i32 {
    result.map_or_else(|refusal| refusal as i32, |()| 0)
}
