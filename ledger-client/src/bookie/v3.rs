//! Version 3 of the bookie protocol: protocol buffers with a transaction id.
//!
//! Only the fields that this client uses are declared.
#![warn(clippy::cast_possible_truncation)]

use std::time::Duration;

use bytes::{BufMut, Bytes};
use prost::{Message, encode_length_delimiter, length_delimiter_len};

use super::DiskSpace;
use super::outbox::Outbox;
use super::{AddKind, Answer, Correlation, Decoded, check_status};
use crate::LedgerId;
use crate::model::digest::MasterKey;
use crate::model::entry::Sealed;

const VERSION: i32 = 3;
/// Any priority above 0 is high. This is the one that Java sends.
const HIGH_PRIORITY: u32 = 100;

const READ: i32 = 1;
const ADD: i32 = 2;
const WRITE_LAC: i32 = 6;
const READ_LAC: i32 = 7;
const BOOKIE_INFO: i32 = 8;
const FORCE: i32 = 10;

const READ_FLAG_FENCE: i32 = 1;
const READ_FLAG_PIGGYBACK: i32 = 2;
const ADD_FLAG_RECOVERY: i32 = 1;
const WRITE_FLAG_DEFERRED_SYNC: i32 = 1;
const INFO_TOTAL_AND_FREE: i64 = 0b11;

/// The keys of two length-delimited fields: the add in a request (101) and its body (4).
const ADD_KEY: [u8; 2] = [0xaa, 0x06];
const BODY_KEY: [u8; 1] = [0x22];

#[derive(Message)]
pub(super) struct Header {
    #[prost(int32, required, tag = "1")]
    version: i32,
    #[prost(int32, required, tag = "2")]
    pub(super) operation: i32,
    #[prost(uint64, required, tag = "3")]
    id: u64,
    #[prost(uint32, optional, tag = "4")]
    priority: Option<u32>,
}

#[derive(Message)]
struct Request {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(message, optional, tag = "100")]
    read: Option<Read>,
    #[prost(message, optional, tag = "103")]
    write_lac: Option<WriteLac>,
    #[prost(message, optional, tag = "104")]
    read_lac: Option<OfLedger>,
    #[prost(message, optional, tag = "105")]
    info: Option<Info>,
    #[prost(message, optional, tag = "107")]
    force: Option<OfLedger>,
}

#[derive(Message)]
struct Read {
    #[prost(int64, required, tag = "1")]
    ledger: i64,
    #[prost(int64, required, tag = "2")]
    entry: i64,
    #[prost(bytes = "vec", optional, tag = "3")]
    key: Option<Vec<u8>>,
    #[prost(int64, optional, tag = "4")]
    previous: Option<i64>,
    #[prost(int64, optional, tag = "5")]
    wait_millis: Option<i64>,
    #[prost(int32, optional, tag = "100")]
    flag: Option<i32>,
}

/// An add without its body, which is framed by hand so that it need not be copied.
#[derive(Message)]
struct AddFields {
    #[prost(int64, required, tag = "1")]
    ledger: i64,
    #[prost(int64, required, tag = "2")]
    entry: i64,
    #[prost(bytes = "vec", required, tag = "3")]
    key: Vec<u8>,
    #[prost(int32, optional, tag = "5")]
    write_flags: Option<i32>,
    #[prost(int32, optional, tag = "100")]
    flag: Option<i32>,
}

#[derive(Message)]
struct WriteLac {
    #[prost(int64, required, tag = "1")]
    ledger: i64,
    #[prost(int64, required, tag = "2")]
    confirmed: i64,
    #[prost(bytes = "vec", required, tag = "3")]
    key: Vec<u8>,
    #[prost(bytes = "bytes", required, tag = "4")]
    body: Bytes,
}

#[derive(Message)]
struct OfLedger {
    #[prost(int64, required, tag = "1")]
    ledger: i64,
}

/// The header and the status are optional here so that their absence is seen, not read as 0,
/// which would mean success.
#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(int32, optional, tag = "2")]
    status: Option<i32>,
    #[prost(message, optional, tag = "100")]
    read: Option<ReadResponse>,
    #[prost(message, optional, tag = "104")]
    read_lac: Option<ReadLacResponse>,
    #[prost(message, optional, tag = "105")]
    info: Option<InfoResponse>,
}

#[derive(Message)]
struct Info {
    #[prost(int64, required, tag = "1")]
    requested: i64,
}

#[derive(Message)]
struct InfoResponse {
    #[prost(uint64, tag = "2")]
    total: u64,
    #[prost(uint64, tag = "3")]
    free: u64,
}

#[derive(Message)]
struct ReadResponse {
    #[prost(bytes = "bytes", optional, tag = "4")]
    body: Option<Bytes>,
    #[prost(int64, optional, tag = "5")]
    confirmed: Option<i64>,
}

#[derive(Message)]
struct ReadLacResponse {
    #[prost(bytes = "bytes", optional, tag = "3")]
    explicit_lac: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    last_entry: Option<Bytes>,
}

impl Header {
    pub(super) fn new(id: u64, operation: i32, priority: Option<u32>) -> Self {
        Self { version: VERSION, operation, id, priority }
    }
}

impl Request {
    fn new(id: u64, operation: i32, priority: Option<u32>) -> Self {
        Self { header: Header::new(id, operation, priority), ..Self::default() }
    }

    fn frame(&self, out: &mut Outbox) {
        self.encode(out.frame(self.encoded_len())).expect("the buffer grows as needed");
    }
}

pub(super) fn encode_read(
    id: u64,
    ledger: LedgerId,
    entry: i64,
    fence: Option<MasterKey>,
    out: &mut Outbox,
) {
    let read = Read {
        ledger: ledger.wire(),
        entry,
        key: fence.map(|key| key.0.into()),
        flag: fence.map(|_| READ_FLAG_FENCE),
        ..Read::default()
    };
    Request { read: Some(read), ..Request::new(id, READ, fence.map(|_| HIGH_PRIORITY)) }.frame(out);
}

pub(super) fn encode_poll(
    id: u64,
    ledger: LedgerId,
    previous: i64,
    wait: Option<Duration>,
    out: &mut Outbox,
) {
    let read = Read {
        ledger: ledger.wire(),
        entry: -1,
        key: None,
        previous: Some(previous),
        wait_millis: wait.and_then(|wait| wait.as_millis().try_into().ok()),
        flag: Some(READ_FLAG_PIGGYBACK),
    };
    Request { read: Some(read), ..Request::new(id, READ, None) }.frame(out);
}

pub(super) fn encode_read_lac(id: u64, ledger: LedgerId, out: &mut Outbox) {
    let read_lac = Some(OfLedger { ledger: ledger.wire() });
    Request { read_lac, ..Request::new(id, READ_LAC, None) }.frame(out);
}

pub(super) fn encode_write_lac(
    id: u64,
    ledger: LedgerId,
    key: MasterKey,
    confirmed: i64,
    body: Bytes,
    out: &mut Outbox,
) {
    let write_lac = Some(WriteLac { ledger: ledger.wire(), confirmed, key: key.0.into(), body });
    Request { write_lac, ..Request::new(id, WRITE_LAC, None) }.frame(out);
}

pub(super) fn encode_force(id: u64, ledger: LedgerId, out: &mut Outbox) {
    let force = Some(OfLedger { ledger: ledger.wire() });
    Request { force, ..Request::new(id, FORCE, None) }.frame(out);
}

pub(super) fn encode_disks(id: u64, out: &mut Outbox) {
    let info = Some(Info { requested: INFO_TOTAL_AND_FREE });
    Request { info, ..Request::new(id, BOOKIE_INFO, None) }.frame(out);
}

pub(super) fn encode_add(
    id: u64,
    ledger: LedgerId,
    key: MasterKey,
    entry: Sealed,
    kind: AddKind,
    out: &mut Outbox,
) {
    let request = Request::new(id, ADD, (kind == AddKind::Recovery).then_some(HIGH_PRIORITY));
    let fields = AddFields {
        ledger: ledger.wire(),
        entry: entry.number(),
        key: key.0.into(),
        write_flags: (kind == AddKind::Deferred).then_some(WRITE_FLAG_DEFERRED_SYNC),
        flag: matches!(kind, AddKind::Recovery | AddKind::Repair).then_some(ADD_FLAG_RECOVERY),
    };
    let delimited = |key: &[u8], len| key.len() + length_delimiter_len(len) + len;
    let add_len = fields.encoded_len() + delimited(&BODY_KEY, entry.stored_len());
    let frame = out.frame(request.encoded_len() + delimited(&ADD_KEY, add_len));
    let mut write = || {
        request.encode(frame)?;
        frame.put_slice(&ADD_KEY);
        encode_length_delimiter(add_len, frame)?;
        fields.encode(frame)?;
        frame.put_slice(&BODY_KEY);
        encode_length_delimiter(entry.stored_len(), frame)
    };
    write().expect("the buffer grows as needed");
    out.put_entry(entry);
}

pub(super) fn decode(frame: Bytes) -> Decoded {
    let response = Response::decode(frame).map_err(|error| error.to_string())?;
    let (header, status) = response.header.zip(response.status).ok_or("a reply is incomplete")?;
    let result = match (response.read, response.read_lac) {
        // A bookie that has one of the two bodies reports the lack of the other as a failure.
        (_, Some(ReadLacResponse { explicit_lac, last_entry }))
            if explicit_lac.is_some() || last_entry.is_some() =>
        {
            Ok(Answer {
                entries: last_entry.into_iter().collect(),
                explicit_lac,
                ..Answer::default()
            })
        }
        (read, _) => check_status(status).map(|()| {
            let ReadResponse { body, confirmed } = read.unwrap_or_default();
            let disks = response.info.map(|InfoResponse { total, free }| DiskSpace { total, free });
            Answer { entries: body.into_iter().collect(), confirmed, disks, ..Answer::default() }
        }),
    };
    Ok((Correlation::Id(header.id), result))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::BookieError;

    fn reply(status: Option<i32>, read_lac: Option<ReadLacResponse>) -> Decoded {
        let header = Some(Request::new(9, READ_LAC, None).header);
        decode(Response { header, status, read_lac, ..Response::default() }.encode_to_vec().into())
    }

    #[test]
    fn one_body_of_a_lac_reply_is_enough() {
        let body = || Some(Bytes::from_static(b"body"));
        let only_lac = ReadLacResponse { explicit_lac: body(), last_entry: None };
        assert_eq!(reply(Some(501), Some(only_lac)).unwrap().1.unwrap().explicit_lac, body());
        let only_entry = ReadLacResponse { explicit_lac: None, last_entry: body() };
        assert_eq!(reply(Some(0), Some(only_entry)).unwrap().1.unwrap().into_entry().ok(), body());
    }

    #[test]
    fn only_the_two_denials_mean_absent() {
        for status in [402, 403] {
            assert_eq!(reply(Some(status), None).unwrap().1.err(), Some(BookieError::Absent));
        }
        for status in [501, 507, 999] {
            assert_eq!(
                reply(Some(status), None).unwrap().1.err(),
                Some(BookieError::Failed(status))
            );
        }
        assert!(reply(None, None).is_err(), "a missing status is not success");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_reply_never_yields_more_than_it_holds(at in 0..40usize, byte: u8) {
            let read = Some(ReadResponse { body: Some(vec![7; 30].into()), confirmed: Some(3) });
            let header = Some(Request::new(9, READ, None).header);
            let mut frame = Response { header, status: Some(0), read, ..Response::default() }.encode_to_vec();
            frame[at] = byte;
            if let Ok((_, Ok(answer))) = decode(frame.clone().into()) {
                prop_assert!(answer.entries.concat().len() < frame.len());
            }
        }
    }
}
