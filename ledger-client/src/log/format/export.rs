//! The file that a log is exported to.
//!
//! The file is a sequence of frames. Each frame ends with the CRC32C of all frames so far, not
//! counting their checksums. So the checksum also detects a frame that is missing, repeated or
//! moved.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::MAX_NUMBER;

const MAGIC: &[u8] = b"curator-log-export 1\n";
/// This value in the length field marks the last frame.
const END: u32 = u32::MAX;
/// No cluster takes a larger record.
const MAX_RECORD: usize = 1 << 30;

/// What a frame says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// The first frame, with the position of the first record.
    Start(u64),
    /// A record's time and payload.
    Record(u64, Bytes),
    /// The last frame.
    End,
}

/// Writes the frames of one file, or reads them.
#[derive(Debug, Default)]
pub struct Frames {
    checksum: u32,
    /// How many frames have been read, and their length.
    count: u64,
    offset: u64,
    has_ended: bool,
}

impl Frames {
    /// Adds `frame` to `file`.
    pub fn encode(&mut self, frame: &Frame, file: &mut BytesMut) {
        let start = file.len();
        match frame {
            Frame::Start(position) => {
                file.put_slice(MAGIC);
                file.put_u64(*position);
            }
            Frame::Record(time, payload) => {
                file.reserve(4 + 8 + payload.len() + 4);
                file.put_u32(payload.len().try_into().expect("a record has a limited size"));
                file.put_u64(*time);
                file.put_slice(payload);
            }
            Frame::End => file.put_u32(END),
        }
        self.checksum = crc32c::crc32c_append(self.checksum, &file[start..]);
        file.put_u32(self.checksum);
    }

    /// The length of the next frame without its checksum, or `None` if `rest` is too short to tell.
    fn length(&self, mut rest: &[u8]) -> io::Result<Option<usize>> {
        if self.has_ended && !rest.is_empty() {
            return Err(self.fault("has more after its end"));
        }
        if self.count == 0 {
            let common = rest.iter().zip(MAGIC).take_while(|(found, due)| found == due).count();
            let problem = match (common, rest.get(common)) {
                (_, None) => return Ok(Some(MAGIC.len() + 8)),
                _ if common == MAGIC.len() => return Ok(Some(MAGIC.len() + 8)),
                (_, Some(b'\r')) if common == MAGIC.len() - 1 => {
                    "has had its line ends changed; it is binary, and must be copied as it is"
                }
                _ if common >= MAGIC.len() - 2 => "is in a later format; use a newer client",
                _ if rest.starts_with(b"\x1f") => "seems to be compressed; unpack it first",
                _ => "is not the export of a log, or has been changed as if it were text",
            };
            return Err(invalid(format!("the input {problem}")));
        }
        match rest.try_get_u32() {
            Err(_) => Ok(None),
            Ok(END) => Ok(Some(4)),
            Ok(length) if length as usize <= MAX_RECORD => Ok(Some(4 + 8 + length as usize)),
            Ok(_) => Err(self.fault("is damaged")),
        }
    }

    fn fault(&self, problem: &str) -> io::Error {
        let records = self.count.saturating_sub(1 + u64::from(self.has_ended));
        invalid(format!("the input {problem}, after {records} records in {} bytes", self.offset))
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, rest: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(length) = self.length(rest)?.filter(|length| length + 4 <= rest.len()) else {
            return Ok(None);
        };
        let mut body = rest.split_to(length).freeze();
        self.checksum = crc32c::crc32c_append(self.checksum, &body);
        let (frame, number) = if self.count == 0 {
            let position = (&body[MAGIC.len()..]).get_u64();
            (Frame::Start(position), position)
        } else if body.get_u32() == END {
            (Frame::End, 0)
        } else {
            let time = body.get_u64();
            (Frame::Record(time, body), time)
        };
        // Only half of the allowed range is accepted, so that later appends cannot exceed it.
        if rest.get_u32() != self.checksum || number >= MAX_NUMBER / 2 {
            return Err(self.fault("is damaged"));
        }
        (self.count, self.offset) = (self.count + 1, self.offset + length as u64 + 4);
        self.has_ended = frame == Frame::End;
        Ok(Some(frame))
    }

    fn decode_eof(&mut self, rest: &mut BytesMut) -> io::Result<Option<Frame>> {
        match self.decode(rest)? {
            None if self.count == 0 && rest.is_empty() => Err(invalid("the input is empty".into())),
            None if !self.has_ended => Err(self.fault("is cut short or damaged")),
            frame => Ok(frame),
        }
    }
}
