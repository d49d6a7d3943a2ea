//! The parts of ZooKeeper's encoding, which is called Jute, that the probe and the proxy need.
//!
//! It does not use the client's codec on purpose. If both used the same code, a test could not
//! notice a bug in it.

use std::io;

use bytes::{Buf, BufMut};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Far above what ZooKeeper and bookies accept. Text such as `ruok` gives a larger number when it
/// is read as a length, so it is refused instead of awaited.
const FRAME_LIMIT: u32 = 256 << 20;

/// Reads a four-byte length and that many bytes.
pub(crate) async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    if length > FRAME_LIMIT {
        return Err(io::Error::other(format!("a frame claims to have {length} bytes")));
    }
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body).await?;
    Ok(body)
}

/// Appends a four-byte length and `bytes`: a string, a buffer or a frame.
pub(crate) fn put_bytes(to: &mut Vec<u8>, bytes: &[u8]) {
    to.put_u32(bytes.len().try_into().expect("no frame has four gigabytes"));
    to.put_slice(bytes);
}

/// Reads fields from the front of a frame. Each method returns `None` if too few bytes are left.
#[derive(Debug)]
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub(crate) fn int(&mut self) -> Option<i32> {
        self.0.try_get_i32().ok()
    }

    pub(crate) fn long(&mut self) -> Option<i64> {
        self.0.try_get_i64().ok()
    }

    /// A negative length means null, which reads as empty.
    pub(crate) fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.int()?;
        self.take(length.try_into().unwrap_or(0))
    }

    pub(crate) fn string(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes()?).into_owned())
    }
}
