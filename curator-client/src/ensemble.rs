//! Where the servers are.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;

use crate::{BoxError, ConnectString, ServerAddress};

/// Tells the client which ZooKeeper servers to try. It is asked again before every round of
/// connection attempts, so the list may change.
#[async_trait]
pub trait EnsembleProvider: Debug + Send + Sync + 'static {
    /// The servers, in any order.
    async fn servers(&self) -> Result<Vec<ServerAddress>, BoxError>;

    /// The addresses of one server. The client tries all of them. By default the system resolves
    /// the name.
    async fn resolve(&self, server: &ServerAddress) -> io::Result<Vec<SocketAddr>> {
        crate::host::resolve(&server.host, server.port).await
    }
}

#[async_trait]
impl EnsembleProvider for ConnectString {
    async fn servers(&self) -> Result<Vec<ServerAddress>, BoxError> {
        Ok(ConnectString::servers(self).to_vec())
    }
}
