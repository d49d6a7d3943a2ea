//! Compression of node data.

use std::fmt::Debug;
use std::io::{self, Read};

use flate2::bufread::{GzEncoder, MultiGzDecoder};

use crate::{Bytes, Error, ErrorKind, Outcome, Result, ZPath};

/// Compresses the data of calls that ask for it. Nothing in a node says that it is compressed.
///
/// Paths include the namespace but not the chroot. [`decompress`](Self::decompress) is not called
/// for an empty node, such as a parent that was created automatically.
#[doc(alias = "CompressionProvider")]
pub trait Compression: Debug + Send + Sync + 'static {
    /// The bytes to store for `data`.
    fn compress(&self, path: &ZPath, data: &[u8]) -> Result<Bytes>;

    /// The data that `stored` stands for.
    fn decompress(&self, path: &ZPath, stored: &[u8]) -> Result<Bytes>;
}

/// Gzip, as Java Curator writes and reads it. This is the default.
#[doc(alias = "GzipCompressionProvider")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gzip {
    /// The largest uncompressed size of a node; 64 MiB by default. It stops a small node from
    /// expanding to fill the memory. Larger writes are refused too, since they could not be read
    /// back.
    pub max_bytes: usize,
}

impl Default for Gzip {
    fn default() -> Self {
        Self { max_bytes: 64 << 20 }
    }
}

impl Gzip {
    fn check_size(self, size: usize) -> Result<()> {
        let limit = self.max_bytes;
        if size > limit {
            let detail = "`Gzip::max_bytes` limits the uncompressed data";
            return Err(Error::not_sent(ErrorKind::TooLarge { size, limit }, detail));
        }
        Ok(())
    }
}

impl Compression for Gzip {
    fn compress(&self, _: &ZPath, data: &[u8]) -> Result<Bytes> {
        self.check_size(data.len())?;
        read_all(GzEncoder::new(data, flate2::Compression::default()))
    }

    fn decompress(&self, _: &ZPath, stored: &[u8]) -> Result<Bytes> {
        let data =
            read_all(MultiGzDecoder::new(stored).take((self.max_bytes as u64).saturating_add(1)))?;
        self.check_size(data.len())?;
        Ok(data)
    }
}

fn read_all(mut reader: impl Read) -> Result<Bytes> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map_err(|cause: io::Error| {
        Error::new(ErrorKind::InvalidData, Outcome::NotSent)
            .with_detail("not gzip")
            .with_source(cause)
    })?;
    // A cache counts only the length of the data against its limit, but the buffer's capacity may
    // be twice that.
    bytes.shrink_to_fit();
    Ok(bytes.into())
}
