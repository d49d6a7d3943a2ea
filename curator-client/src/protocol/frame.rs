//! Framing: each message on a connection is preceded by its length.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::jute::{Malformed, Sink};

/// The size of a reply's header: xid, zxid and error code.
const HEADER_BYTES: usize = 16;

/// Appends what `body` writes, as one frame.
pub(crate) fn write_frame(out: &mut BytesMut, body: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put(&0i32);
    body(out);
    let length = i32::try_from(out.len() - start - 4).expect("a message is under 2 GiB");
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// One message, without its length.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    /// The message, or only its first 16 bytes if it is oversized.
    pub body: Bytes,
    /// The size of a message that is over the limit.
    pub oversized: Option<usize>,
}

/// Splits a stream into frames. It skips the body of a frame that is over the limit, so that the
/// connection can still be used.
#[derive(Debug)]
pub struct Framer {
    limit: usize,
    skip: usize,
}

impl Framer {
    /// A [`Decoder`] for messages of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, skip: 0 }
    }
}

impl Decoder for Framer {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        let skipped = self.skip.min(input.len());
        input.advance(skipped);
        self.skip -= skipped;
        let Some(length) = input.first_chunk().copied().map(i32::from_be_bytes) else {
            return Ok(None);
        };
        let length = usize::try_from(length).map_err(|_| Malformed("a length is negative"))?;
        let oversized = Some(length).filter(|&length| length > self.limit.max(HEADER_BYTES));
        let kept = if oversized.is_some() { HEADER_BYTES } else { length };
        if input.len() - 4 < kept {
            return Ok(None);
        }
        input.advance(4);
        self.skip = length - kept;
        Ok(Some(Frame { body: input.split_to(kept).freeze(), oversized }))
    }
}

impl From<Malformed> for io::Error {
    fn from(malformed: Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, malformed)
    }
}
