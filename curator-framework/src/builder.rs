//! A client's settings and their defaults.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use crate::config::Config;
use crate::driver::Driver;
use crate::retry::RetryPolicy;
use crate::schema::SchemaSet;
use crate::tracker::{Tracked, Tracker};
use crate::{
    AclProvider, Auth, Client, ClientBuilder, Compression, Curator, EnsembleProvider, IntoData,
    Result, ZPath,
};

/// The settings of a [`Curator`] that has not started yet (Java Curator's *latent* state). Await
/// the builder to connect. Mistakes in the settings are reported when the client starts.
#[doc(alias = "CuratorFrameworkFactory")]
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct CuratorBuilder {
    client: ClientBuilder,
    namespace: String,
    tracks_ensemble: bool,
    config: Config,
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
        Self { client, namespace: String::new(), tracks_ensemble: false, config: Config::default() }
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

    /// Puts every path below `namespace`, such as `billing` or `/apps/billing`. If the namespace's
    /// own nodes are missing when a call needs them, they are created. They are persistent, so data
    /// stored at the namespace's root is never removed automatically.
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

    /// The compression that calls use when they ask for it; [`Gzip`](crate::Gzip) by default.
    pub fn compression(mut self, compression: impl Compression) -> Self {
        self.config.compression = Arc::new(compression);
        self
    }

    /// Compresses and decompresses in every call that does not opt out. This includes the data that
    /// recipes store, so every client that shares those nodes needs the same setting.
    #[doc(alias = "enableCompression")]
    pub fn compress_all(mut self) -> Self {
        self.config.compress_all = true;
        self
    }

    /// The longest time for which the slot of an [exactly-once
    /// write](crate#writes-and-lost-replies) is protected from being deleted by other clients; one
    /// day by default.
    ///
    /// A slot is normally protected until the call's deadline, so this matters only to calls with a
    /// later deadline or none. If the slot is gone when a lost reply must be checked, the outcome
    /// is unknown.
    pub fn receipt_lifetime(mut self, lifetime: Duration) -> Self {
        self.config.receipt_lifetime = lifetime;
        self
    }

    /// Refuses calls that break these [rules](crate::schema), before anything is sent.
    #[doc(alias = "schemaSet")]
    pub fn schemas(mut self, schemas: SchemaSet) -> Self {
        self.config.schemas = schemas;
        self
    }

    /// Follows the list of members that the servers publish, and reconnects to those members. If
    /// none of them can be reached, the servers that the client started with are tried too.
    ///
    /// Host names and the chroot are kept. Servers publish their plain client ports, so together with
    /// TLS this is [`Unsupported`](crate::ErrorKind::Unsupported).
    #[doc(alias = "ensembleTracker")]
    pub fn track_ensemble(self) -> Self {
        Self { tracks_ensemble: true, ..self }
    }

    /// Starts the client without waiting for a connection. Calls wait for one.
    ///
    /// # Errors
    /// Those of [`ClientBuilder::start`], or an invalid namespace.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn start(self) -> Result<Curator> {
        let (client, finish) = self.prepare()?;
        client.start().and_then(finish)
    }

    /// Starts the client and waits for its first connection.
    ///
    /// # Errors
    /// Those of [`ClientBuilder::connect`], or an invalid namespace.
    pub async fn connect(self) -> Result<Curator> {
        let (client, finish) = self.prepare()?;
        client.connect().await.and_then(finish)
    }

    /// Returns the builder of the [`Client`], and a function that makes the [`Curator`] from that
    /// client.
    fn prepare(self) -> Result<(ClientBuilder, impl FnOnce(Client) -> Result<Curator>)> {
        let Self { mut client, namespace, tracks_ensemble, config } = self;
        let namespace = ZPath::from_setting(&namespace)?;
        let tracker = tracks_ensemble.then(Arc::<Tracker>::default);
        if let Some(tracker) = tracker.clone() {
            client = client.map_ensemble(|seeds| Arc::new(Tracked { tracker, seeds }));
        }
        Ok((client, move |client: Client| {
            #[cfg(feature = "tls")]
            if tracks_ensemble && client.settings().tls.is_some() {
                let detail =
                    "ensemble tracking cannot be used with TLS: servers publish their plain ports";
                return Err(crate::Error::not_sent(crate::ErrorKind::Unsupported, detail));
            }
            let zk = Curator::start(client, namespace, config);
            tracker.into_iter().for_each(|tracker| tracker.start(&zk));
            Ok(zk)
        }))
    }
}

/// Awaiting the builder is the same as awaiting [`connect`](CuratorBuilder::connect).
impl IntoFuture for CuratorBuilder {
    type Output = Result<Curator>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.connect())
    }
}
