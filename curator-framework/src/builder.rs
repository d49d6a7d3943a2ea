//! A client's settings and their defaults.

use std::sync::Arc;
use std::time::Duration;

use crate::driver::Driver;
use crate::retry::RetryPolicy;
use crate::{
    Acl, AclProvider, Auth, Bytes, ClientBuilder, Compression, Curator, EnsembleProvider, Gzip,
    IntoData, Result, ZPath,
};

/// A client that has not started yet: Curator's *latent* state. Mistakes in its settings are
/// reported when it starts.
#[doc(alias = "CuratorFrameworkFactory")]
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `connect` or `start`"]
pub struct CuratorBuilder {
    client: ClientBuilder,
    namespace: String,
    config: Config,
}

/// The settings that all views of a client share.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) operation_timeout: Duration,
    pub(crate) default_data: Bytes,
    pub(crate) acl: Arc<dyn AclProvider>,
    pub(crate) compression: Arc<dyn Compression>,
    pub(crate) compress_all: bool,
    pub(crate) receipt_lifetime: Duration,
}

macro_rules! client_settings {
    ($($(#[$gate:meta])? $name:ident($($argument:ident: $type:ty)?);)*) => {$(
        #[doc = concat!("See [`ClientBuilder::", stringify!($name), "`].")]
        $(#[$gate])?
        pub fn $name(self $(, $argument: $type)?) -> Self {
            Self { client: self.client.$name($($argument)?), ..self }
        }
    )*};
}

impl From<ClientBuilder> for CuratorBuilder {
    fn from(client: ClientBuilder) -> Self {
        let config = Config {
            operation_timeout: Duration::from_secs(60),
            default_data: Bytes::new(),
            acl: Arc::new(Acl::open()),
            compression: Arc::new(Gzip::default()),
            compress_all: false,
            receipt_lifetime: Duration::from_secs(24 * 3600),
        };
        Self { client, namespace: String::new(), config }
    }
}

impl CuratorBuilder {
    /// A builder for the servers that `provider` names.
    pub fn with_provider(provider: impl EnsembleProvider) -> Self {
        ClientBuilder::with_provider(provider).into()
    }

    client_settings! {
        chroot(chroot: ZPath);
        session_timeout(timeout: Duration);
        connection_timeout(timeout: Duration);
        allow_read_only();
        max_request_bytes(limit: usize);
        max_reply_bytes(limit: usize);
        retry_policy(policy: impl RetryPolicy);
        auth(auth: Auth);
        #[cfg(feature = "tls")]
        tls(tls: crate::security::Tls);
        #[cfg(feature = "sasl")]
        sasl(sasl: crate::security::Sasl);
        driver(driver: impl Driver);
    }

    /// Puts every path below `namespace`, such as `billing` or `/apps/billing`. Its nodes are made,
    /// as containers, whenever a call needs them.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// How long a call may take unless it is given a deadline; 60 s by default.
    pub fn operation_timeout(mut self, timeout: Duration) -> Self {
        self.config.operation_timeout = timeout;
        self
    }

    /// The data of nodes that are created without any; empty by default.
    pub fn default_data(mut self, data: impl IntoData) -> Self {
        self.config.default_data = data.into_data();
        self
    }

    /// Chooses the ACL of nodes that are created without one.
    pub fn acl_provider(mut self, provider: impl AclProvider) -> Self {
        self.config.acl = Arc::new(provider);
        self
    }

    /// How calls that ask for compression get it; [`Gzip`] by default.
    pub fn compression(mut self, compression: impl Compression) -> Self {
        self.config.compression = Arc::new(compression);
        self
    }

    /// Compresses and decompresses in every call that does not opt out. That covers the payloads of
    /// recipes too, so all peers must agree.
    #[doc(alias = "enableCompression")]
    pub fn compress_all(mut self) -> Self {
        self.config.compress_all = true;
        self
    }

    /// How long the receipt of a [`commit_once`](crate::Transaction::commit_once) is safe from other
    /// clients' clean-up; one day by default. A lost reply can be settled for half that time.
    pub fn receipt_lifetime(mut self, lifetime: Duration) -> Self {
        self.config.receipt_lifetime = lifetime;
        self
    }

    /// Starts the client without waiting for a connection. Calls wait for one.
    ///
    /// # Errors
    /// Those of [`ClientBuilder::start`], or an invalid namespace.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn start(self) -> Result<Curator> {
        let namespace = ZPath::from_setting(&self.namespace)?;
        Ok(Curator::start(self.client.start()?, namespace, self.config))
    }

    /// Starts the client and waits for its first connection.
    ///
    /// # Errors
    /// Those of [`ClientBuilder::connect`], or an invalid namespace.
    pub async fn connect(self) -> Result<Curator> {
        let namespace = ZPath::from_setting(&self.namespace)?;
        Ok(Curator::start(self.client.connect().await?, namespace, self.config))
    }
}
