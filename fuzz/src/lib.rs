//! What each fuzz target does with an input. A panic is a finding.

use bytes::{Bytes, BytesMut};
use curator_client::driver::Request;
use curator_client::protocol::{Command, Framer, Hello, Incoming, Message, Welcome, write_request};
use curator_recipes::queues::envelope;
pub use ledger_client::fuzzing::{bookie, disk, dlog, metadata};
use ledger_client::log::format::{Assembler, Batch, Frames, Head, Page, Place};
use tokio_util::codec::Decoder;

/// Makes a binary that is a fuzz target under `cargo fuzz`, and otherwise replays the files that it
/// is given.
#[macro_export]
macro_rules! target {
    ($check:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$check(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut files = std::env::args_os().skip(1);
            files.try_for_each(|file| std::fs::read(file).map(|input| $crate::$check(&input)))
        }
    };
}

/// Reads the input as a stream of ZooKeeper frames, and then as a request followed by its reply.
/// For the second, the first byte of the input is the request's length.
pub fn zookeeper(input: &[u8]) {
    let (mut framer, mut stream) = (Framer::new(64), BytesMut::from(input));
    while let Ok(Some(frame)) = framer.decode(&mut stream) {
        assert!(frame.body.len() <= 64);
    }
    let Some((&length, rest)) = input.split_first() else { return };
    let mut reply = Bytes::copy_from_slice(rest);
    let request = reply.split_to(rest.len().min(length.into()));
    _ = (Hello::read(request.clone()), Welcome::read(reply.clone()));
    _ = Message::read(reply.clone(), &Request::Barrier);
    if let Ok(Incoming { command: Command::Request(request), xid, .. }) = Incoming::read(request) {
        _ = Message::read(reply, &request);
        let mut again = BytesMut::new();
        write_request(xid, &request, &mut again);
        assert!(Incoming::read(again.split_off(4).freeze()).is_ok());
    }
}

/// Reads a queue's envelope, and writes it back.
pub fn queue(input: &[u8]) {
    if let Ok(items) = envelope::decode(&Bytes::copy_from_slice(input)) {
        assert_eq!(envelope::encode(&items).expect("what was read can be written"), input);
    }
}

/// Reads a log's head, a page of its list, a cursor, an entry and a run of entries.
pub fn log(input: &[u8]) {
    if let Ok(head) = Head::decode(input) {
        assert_eq!(Head::decode(&head.encode()).map(|again| again.encode()), Ok(head.encode()));
    }
    if let Ok(page) = Page::decode(input) {
        assert_eq!(Page::decode(&page.encode()).map(|again| again.encode()), Ok(page.encode()));
    }
    if let Ok(batch) = Batch::decode(Bytes::copy_from_slice(input)) {
        assert!(batch.count() < input.len());
    }
    if let Ok(place) = Place::decode(input) {
        assert_eq!(Place::decode(&place.encode()), Ok(place));
    }
    // The first byte is the length of each entry.
    let Some((&length, entries)) = input.split_first() else { return };
    let mut assembler = Assembler::default();
    for entry in entries.chunks(usize::from(length).max(1)) {
        match assembler.push(Bytes::copy_from_slice(entry)) {
            Ok(batch) => assert!(batch.into_iter().flatten().flatten().count() < input.len()),
            Err(_) => break,
        }
    }
}

/// Reads the export of a log, and writes the frames again. Whatever the reader accepts must come
/// out byte for byte.
pub fn export(input: &[u8]) {
    let (mut reader, mut rest) = (Frames::default(), BytesMut::from(input));
    let (mut writer, mut copy) = (Frames::default(), BytesMut::new());
    loop {
        match reader.decode_eof(&mut rest) {
            Ok(Some(frame)) => writer.encode(&frame, &mut copy),
            Ok(None) => return assert_eq!(copy, input),
            Err(_) => return assert!(input.starts_with(&copy)),
        }
    }
}
