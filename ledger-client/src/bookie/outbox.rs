//! The bytes that wait to be written to one connection.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use crate::model::entry::Sealed;

/// A payload this small is cheaper to copy than to give a slice of its own.
const COPY_BELOW: usize = 256;
/// `IOV_MAX` on Linux and macOS.
const MAX_SLICES: usize = 1024;
const SCRATCH_SIZE: usize = 16 << 10;

/// Frames of many requests, written with one system call and without copying large payloads.
#[derive(Default)]
pub(super) struct Outbox {
    chunks: VecDeque<Bytes>,
    /// Comes after all chunks.
    scratch: BytesMut,
    needs_flush: bool,
    framed: u64,
    written: u64,
}

impl Outbox {
    /// Starts a frame of `len` bytes, and returns the buffer for its first part.
    pub(super) fn frame(&mut self, len: usize) -> &mut BytesMut {
        if self.scratch.capacity() - self.scratch.len() < 2 * COPY_BELOW {
            self.cut();
            self.scratch.reserve(SCRATCH_SIZE);
        }
        self.framed += 4 + len as u64;
        self.scratch.put_u32(u32::try_from(len).expect("frames are limited to less than 2 GiB"));
        &mut self.scratch
    }

    pub(super) fn put_entry(&mut self, entry: Sealed) {
        self.scratch.put_slice(entry.head());
        if entry.payload.len() < COPY_BELOW {
            self.scratch.put_slice(&entry.payload);
        } else {
            self.cut();
            self.chunks.push_back(entry.payload);
        }
    }

    fn cut(&mut self) {
        if !self.scratch.is_empty() {
            self.chunks.push_back(self.scratch.split().freeze());
        }
    }

    /// The bytes of all frames so far.
    pub(super) fn framed(&self) -> u64 {
        self.framed
    }

    /// How many of those the stream has taken.
    pub(super) fn written(&self) -> u64 {
        self.written
    }

    /// Writes until all is flushed or the stream takes no more.
    pub(super) fn poll_write(
        &mut self,
        mut stream: Pin<&mut (impl AsyncWrite + ?Sized)>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.cut();
        while !self.chunks.is_empty() {
            let slices: Vec<_> =
                self.chunks.iter().take(MAX_SLICES).map(|chunk| IoSlice::new(chunk)).collect();
            let mut taken = ready!(stream.as_mut().poll_write_vectored(cx, &slices))?;
            if taken == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.written += taken as u64;
            self.needs_flush = true;
            while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= taken) {
                taken -= chunk.len();
            }
            if let Some(partial) = self.chunks.front_mut() {
                partial.advance(taken);
            }
        }
        if self.needs_flush {
            ready!(stream.poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
