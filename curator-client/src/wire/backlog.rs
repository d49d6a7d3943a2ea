//! Keeps the requests that a session has left on a server from doing harm when it returns there.
//!
//! The leader refuses writes from a server that their session has left. But it queues them, whereas
//! it hands a session back at once, so a write that we have ruled out could yet be applied if we
//! asked to return. A server forwards what all sessions send in one order, so a barrier of a new
//! session pushes the old requests ahead of it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::{self, Failure, Ready};
use crate::Deadline;
use crate::driver::Link;

/// Where requests of one session may still wait.
#[derive(Clone, Default)]
pub(super) struct Backlogs {
    /// The addresses that were drained since a request was last left, if one ever was.
    drained: Option<Vec<SocketAddr>>,
}

impl Backlogs {
    pub(super) fn may_be_at(&self, address: SocketAddr) -> bool {
        self.drained.as_ref().is_some_and(|drained| !drained.contains(&address))
    }

    /// Notes a write or a hello without an answer. Any address may be another of the server that
    /// has it, as on a dual-stack host.
    ///
    /// The leader's answer to such a hello would pass for that to the next, which would then still
    /// be on its way, and could take the session back at any time.
    pub(super) fn request_left(&mut self) {
        self.drained = Some(Vec::new());
    }

    pub(super) fn drained(&mut self, address: SocketAddr) {
        self.drained.get_or_insert_default().push(address);
    }
}

/// Returns once the leader has judged all that was waiting at `address`. Each of the two commits
/// that this takes may last for `limit`; `None` means that one did not come.
pub(super) async fn drain(
    host: &str,
    address: SocketAddr,
    link: &Link,
    allow_read_only: bool,
    limit: Duration,
) -> Option<Result<(), Failure>> {
    let mut stranger = None;
    let opened = handshake::open(host, address, link, &mut stranger, allow_read_only);
    let outcome = match Deadline::after(limit).run(opened).await? {
        Ok(ready) => Deadline::after(limit).run(flush(ready)).await?,
        Err(failure) => Err(failure),
    };
    Some(outcome.map_err(|failure| match failure {
        Failure::Expired => io::Error::other("a session that was just opened has expired").into(),
        other => other,
    }))
}

async fn flush(Ready { mut channel, established, .. }: Ready) -> Result<(), Failure> {
    // A read-only server has dropped what it held.
    if !established.read_only {
        channel.barrier().await?;
    }
    channel.leave().await;
    Ok(())
}
