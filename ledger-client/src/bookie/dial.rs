//! Everything between "a request needs this bookie" and "the stream is ready for requests".

use std::pin::Pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::Registry;
use crate::{BookieError, BookieId};

pub(super) trait Transport: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Transport for T {}

pub(super) type Stream = Pin<Box<dyn Transport>>;

/// Opens streams to bookies. The caller sets the deadline.
pub(super) struct Dialer {
    pub(super) registry: Arc<Registry>,
}

impl Dialer {
    /// Looks up the address and resolves its host each time, since both can change.
    ///
    /// Any exchange that precedes requests belongs here. It can use v3 whatever the connection
    /// is for, as a bookie goes from v3 to v2 at the first v2 frame.
    pub(super) async fn dial(&self, bookie: &BookieId) -> Result<Stream, BookieError> {
        let address = self.registry.resolve(bookie).await;
        let address =
            address.ok_or_else(|| BookieError::Unreachable("it is not registered".into()))?;
        let unreachable = |error| BookieError::Unreachable(format!("{address}: {error}").into());
        let socket =
            TcpStream::connect((address.host.as_str(), address.port)).await.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        tracing::debug!(%bookie, %address, "connected");
        Ok(Box::pin(socket))
    }
}
