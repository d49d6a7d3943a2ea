//! Asks a real or embedded bookie which entries it holds, without using the client under test.

use std::io;

use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::listing::decode;
use super::store::Refusal;
use super::v3::{Request, Response};
use crate::jute::{put_bytes, read_frame};

/// Asks for the list of a ledger's entries on a new connection, and returns the reply undecoded.
pub(crate) async fn ask_for_listing(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ledger: u64,
) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    put_bytes(&mut frame, &Request::list(ledger.cast_signed()).encode_to_vec());
    stream.write_all(&frame).await?;
    read_frame(&mut stream).await
}

/// Asks the bookie at the other end of a new connection which entries of `ledger` it holds.
pub(crate) async fn list_entries(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    ledger: u64,
) -> io::Result<Vec<u64>> {
    let response = Response::decode(&ask_for_listing(stream, ledger).await?[..])?;
    match response.list.and_then(|list| decode(&list.first?)) {
        Some(entries) => Ok(entries),
        None if response.status == Refusal::NoLedger as i32 => Ok(Vec::new()),
        None => {
            Err(io::Error::other(format!("the bookie answered with status {}", response.status)))
        }
    }
}
