//! Opens a connection to a bookie: finds its address, connects, and sets up TLS and SASL.

use std::pin::Pin;
use std::sync::Arc;

use curator_framework::host;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Registry;
use crate::{BookieError, BookieId};

pub(super) trait Transport: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Transport for T {}

pub(super) type Stream = Pin<Box<dyn Transport>>;

/// What every connection to a bookie must begin with.
#[derive(Clone, Debug, Default)]
pub(crate) struct Security {
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<crate::security::Tls>,
    #[cfg(feature = "sasl")]
    pub(crate) sasl: Option<crate::security::Sasl>,
    #[cfg(feature = "sasl")]
    pub(crate) allow_bookies_without_sasl: bool,
}

impl Security {
    pub(crate) fn is_set(&self) -> bool {
        let protections: &[bool] = &[
            #[cfg(feature = "tls")]
            self.tls.is_some(),
            #[cfg(feature = "sasl")]
            self.sasl.is_some(),
        ];
        protections.contains(&true)
    }
}

/// Opens streams to bookies. The caller sets the deadline.
pub(super) struct Dialer {
    pub(super) registry: Arc<Registry>,
    #[cfg_attr(not(any(feature = "tls", feature = "sasl")), expect(dead_code, reason = "empty"))]
    pub(super) security: Security,
}

impl Dialer {
    /// Looks up the address and resolves its host each time, since both can change.
    pub(super) async fn dial(&self, bookie: &BookieId) -> Result<Stream, BookieError> {
        // Another bookie may have taken over the address of one that has left the cluster. It would
        // deny entries that the old bookie had, and we would take that as the old bookie's answer.
        if self.registry.has_left(bookie).await {
            return Err(BookieError::Gone);
        }
        let address = self.registry.resolve(bookie).await;
        let address =
            address.ok_or_else(|| BookieError::Unreachable("it is not registered".into()))?;
        let unreachable = |error| BookieError::Unreachable(format!("{address}: {error}").into());
        let socket =
            host::connect_by_name(&address.host, address.port).await.map_err(unreachable)?;
        let stream = Box::pin(socket);
        #[cfg(any(feature = "tls", feature = "sasl"))]
        let stream = super::greeting::greet(stream, &address.host, &self.security).await?;
        tracing::debug!(%bookie, %address, "connected");
        Ok(stream)
    }
}
