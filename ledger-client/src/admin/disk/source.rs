//! A file that is read in order, and never past the length that it had when it was opened.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{DiskError, Result};

/// No bookie can be set to take a larger entry.
const MAX_RECORD_BYTES: u64 = 1 << 30;

trait Input: Read + Seek + Send {}

impl<T: Read + Seek + Send> Input for T {}

pub(super) struct Source {
    path: PathBuf,
    reader: BufReader<Box<dyn Input>>,
    at: u64,
    len: u64,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(DiskError::at(path))?.is_file() {
            return Err(DiskError::WrongFormat { path: path.into(), expected: "a regular file" });
        }
        let file = File::open(path).map_err(DiskError::at(path))?;
        let len = file.metadata().map_err(DiskError::at(path))?.len();
        let reader = BufReader::with_capacity(64 << 10, Box::new(file) as Box<dyn Input>);
        Ok(Self { path: path.into(), reader, at: 0, len })
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(super) fn in_memory(data: &[u8]) -> Self {
        let reader = BufReader::new(Box::new(io::Cursor::new(data.to_vec())) as Box<dyn Input>);
        Self { path: "memory".into(), reader, at: 0, len: data.len() as u64 }
    }

    pub(super) fn at(&self) -> u64 {
        self.at
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn left(&self) -> u64 {
        self.len - self.at
    }

    /// Reads the magic word and the version with which each kind of file starts.
    pub(super) fn version(&mut self, magic: &[u8; 4], expected: &'static str) -> Result<u32> {
        if !magic.starts_with(&self.bytes(self.left().min(4), 0)?) {
            return Err(self.wrong_format(expected));
        }
        Ok(u32::from_be_bytes(self.array(0)?))
    }

    /// Reads the next bytes. `start` is the offset of the record that they belong to, for the error
    /// if the file ends early.
    pub(super) fn array<const N: usize>(&mut self, start: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.require(N as u64, start)?;
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// As [`array`](Self::array). Nothing is allocated for bytes that the file lacks.
    pub(super) fn bytes(&mut self, len: u64, start: u64) -> Result<Bytes> {
        if len > MAX_RECORD_BYTES {
            return Err(match self.next_data()? {
                Some(_) => self.damaged(start, format!("a record cannot have {len} bytes")),
                None => self.torn(start, "the length of a record is incomplete"),
            });
        }
        self.require(len, start)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(bytes.into())
    }

    /// Moves forwards or backwards to `offset`. `start` is as for [`array`](Self::array).
    pub(super) fn seek(&mut self, offset: u64, start: u64) -> Result<()> {
        self.require(offset.saturating_sub(self.at), start)?;
        let step = offset.cast_signed() - self.at.cast_signed();
        self.reader.seek_relative(step).map_err(DiskError::at(&self.path))?;
        self.at = offset;
        Ok(())
    }

    /// The offset of the next byte that is not zero. The read position does not move.
    pub(super) fn next_data(&mut self) -> Result<Option<u64>> {
        let (start, mut found) = (self.at, None);
        while found.is_none() && self.left() > 0 {
            let left = usize::try_from(self.left()).unwrap_or(usize::MAX);
            let buffer = self.reader.fill_buf().map_err(DiskError::at(&self.path))?;
            let len = buffer.len().min(left);
            if len == 0 {
                return Err(DiskError::at(&self.path)(io::ErrorKind::UnexpectedEof.into()));
            }
            found = buffer[..len].iter().position(|byte| *byte != 0).map(|at| self.at + at as u64);
            self.reader.consume(len);
            self.at += len as u64;
        }
        self.seek(start, start)?;
        Ok(found)
    }

    /// Reads the length that precedes each record. `None` means that only preallocated zeros are
    /// left.
    pub(super) fn record_length(&mut self) -> Result<Option<i32>> {
        let start = self.at;
        match self.next_data()? {
            None => Ok(None),
            Some(data) if data >= start + 4 => {
                let reason = format!("zeros end the records, but there is more from byte {data}");
                Err(self.damaged(start, reason))
            }
            Some(_) => Ok(Some(i32::from_be_bytes(self.array(start)?))),
        }
    }

    pub(super) fn torn(&self, offset: u64, reason: impl Into<String>) -> DiskError {
        DiskError::Torn { path: self.path.clone(), offset, reason: reason.into() }
    }

    pub(super) fn damaged(&self, offset: u64, reason: impl Into<String>) -> DiskError {
        DiskError::Damaged { path: self.path.clone(), offset, reason: reason.into() }
    }

    pub(super) fn wrong_format(&self, expected: &'static str) -> DiskError {
        DiskError::WrongFormat { path: self.path.clone(), expected }
    }

    fn require(&self, len: u64, start: u64) -> Result<()> {
        match len.saturating_sub(self.left()) {
            0 => Ok(()),
            lack => Err(self.torn(start, format!("what starts there lacks {lack} bytes or more"))),
        }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.reader.read_exact(bytes).map_err(DiskError::at(&self.path))?;
        self.at += bytes.len() as u64;
        Ok(())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} of {}", self.path.display(), self.at, self.len)
    }
}
