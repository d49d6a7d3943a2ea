//! The settings that a started client hands to its driver.

use std::sync::Arc;
use std::time::Duration;

use crate::{EnsembleProvider, ZPath};

/// The client's settings that concern a driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where the servers are.
    pub ensemble: Arc<dyn EnsembleProvider>,
    /// The chroot. It is already part of every path that a driver gets.
    pub chroot: ZPath,
    /// The session timeout to ask for.
    pub session_timeout: Duration,
    /// How long one round of attempts over all servers may take.
    pub connection_timeout: Duration,
    /// Whether the driver may use a server that has no quorum, and so answers reads only.
    pub allow_read_only: bool,
    /// The largest request that a driver is given.
    pub max_request_bytes: usize,
    /// The largest reply to accept.
    pub max_reply_bytes: usize,
    /// The TLS that every connection must use.
    #[cfg(feature = "tls")]
    pub tls: Option<crate::security::Tls>,
    /// The SASL credentials that every connection must prove.
    #[cfg(feature = "sasl")]
    pub sasl: Option<crate::security::Sasl>,
}
