//! A client's settings and their defaults.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use crate::client_core::ClientCore;
use crate::link::Driver;
use crate::retry::{ExponentialBackoff, RetryPolicy};
use crate::settings::Settings;
use crate::wire::WireDriver;
use crate::{
    Auth, Client, ConnectString, Deadline, EnsembleProvider, Error, ErrorKind, Result, ZPath,
};

/// The settings of a [`Client`] that has not started yet. Await the builder to connect. Mistakes in
/// the settings are reported when the client starts.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct ClientBuilder {
    settings: Result<Settings>,
    retry_policy: Arc<dyn RetryPolicy>,
    auth: Vec<Auth>,
    driver: Option<Arc<dyn Driver>>,
}

impl ClientBuilder {
    pub(crate) fn new(connect_string: &str) -> Self {
        Self::from_ensemble(connect_string.parse().map(|parsed: ConnectString| {
            let chroot = parsed.chroot().clone();
            (Arc::new(parsed) as _, chroot)
        }))
    }

    /// A builder for the servers that `provider` names.
    pub fn with_provider(provider: impl EnsembleProvider) -> Self {
        Self::from_ensemble(Ok((Arc::new(provider), ZPath::root())))
    }

    fn from_ensemble(ensemble: Result<(Arc<dyn EnsembleProvider>, ZPath)>) -> Self {
        let settings = ensemble.map(|(ensemble, chroot)| Settings {
            ensemble,
            chroot,
            session_timeout: Duration::from_secs(60),
            connection_timeout: Duration::from_secs(15),
            allow_read_only: false,
            max_request_bytes: 0xf_ffff,
            max_reply_bytes: 64 << 20,
            #[cfg(feature = "tls")]
            tls: None,
            #[cfg(feature = "sasl")]
            sasl: None,
        });
        let retry_policy = Arc::new(ExponentialBackoff::default());
        Self { settings, retry_policy, auth: Vec::new(), driver: None }
    }

    fn change(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        self.settings.iter_mut().next().map(change);
        self
    }

    /// Puts every path below `chroot`. This replaces any chroot in the connect string.
    pub fn chroot(self, chroot: ZPath) -> Self {
        self.change(|settings| settings.chroot = chroot)
    }

    /// Wraps the ensemble provider in another. The framework uses this for `track_ensemble`.
    #[doc(hidden)]
    pub fn map_ensemble(
        self,
        wrap: impl FnOnce(Arc<dyn EnsembleProvider>) -> Arc<dyn EnsembleProvider>,
    ) -> Self {
        self.change(|settings| settings.ensemble = wrap(settings.ensemble.clone()))
    }

    /// The session timeout to ask for; 60 s by default. A server raises or lowers it to fit its own
    /// limits, which by default are 2 and 20 times its `tickTime`.
    pub fn session_timeout(self, timeout: Duration) -> Self {
        self.change(|settings| settings.session_timeout = timeout)
    }

    /// How long [`connect`](Self::connect) waits for the first connection; 15 s by default. It is
    /// also the time that one round of attempts shares out among the servers.
    pub fn connection_timeout(self, timeout: Duration) -> Self {
        self.change(|settings| settings.connection_timeout = timeout)
    }

    /// Lets the client connect to a server that has lost contact with the majority, if no other can
    /// be reached. Such a server answers reads only.
    #[doc(alias = "canBeReadOnly")]
    pub fn allow_read_only(self) -> Self {
        self.change(|settings| settings.allow_read_only = true)
    }

    /// The largest request to send, in bytes. Keep it equal to the servers' `jute.maxbuffer`, whose
    /// default is also the default here: 1,048,575.
    ///
    /// A server cannot read back a record of its transaction log that is over twice that size. So
    /// the client also refuses a write that could make such a record, and an ephemeral node that
    /// could make the record of the session's end that large.
    pub fn max_request_bytes(self, limit: usize) -> Self {
        self.change(|settings| settings.max_request_bytes = limit)
    }

    /// The largest reply to accept; 64 MiB by default. A larger one fails its own request only.
    pub fn max_reply_bytes(self, limit: usize) -> Self {
        self.change(|settings| settings.max_reply_bytes = limit)
    }

    /// The policy of retry loops; [`ExponentialBackoff`] by default.
    pub fn retry_policy(self, policy: impl RetryPolicy) -> Self {
        Self { retry_policy: Arc::new(policy), ..self }
    }

    /// Adds credentials to present on every connection.
    pub fn auth(mut self, auth: Auth) -> Self {
        self.auth.push(auth);
        self
    }

    /// Uses TLS on every connection. The connect string must name the servers' secure ports.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: crate::security::Tls) -> Self {
        self.change(|settings| settings.tls = Some(tls))
    }

    /// Authenticates with SASL on every connection. A server that does not complete SASL is not
    /// used.
    #[cfg(feature = "sasl")]
    pub fn sasl(self, sasl: crate::security::Sasl) -> Self {
        self.change(|settings| settings.sasl = Some(sasl))
    }

    /// Runs sessions on `driver` in place of [`WireDriver`].
    pub fn driver(self, driver: impl Driver) -> Self {
        Self { driver: Some(Arc::new(driver)), ..self }
    }

    /// Starts the client without waiting for a connection. It keeps trying until it is closed.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConnectString`], or [`ErrorKind::InvalidArgument`] for another setting.
    /// [`ErrorKind::Unsupported`] if the driver lacks the TLS or SASL that is asked for.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn start(self) -> Result<Client> {
        let settings = self.settings?;
        let sizes = 1024..=i32::MAX as usize;
        let flaw = if settings.session_timeout.as_millis() == 0 {
            "the session timeout is under 1 ms"
        } else if settings.connection_timeout.as_millis() == 0 {
            "the connection timeout is under 1 ms"
        } else if !sizes.contains(&settings.max_request_bytes) {
            "`max_request_bytes` must be at least 1 KiB and under 2 GiB"
        } else if !sizes.contains(&settings.max_reply_bytes) {
            "`max_reply_bytes` must be at least 1 KiB and under 2 GiB"
        } else {
            let driver = self.driver.unwrap_or_else(|| Arc::new(WireDriver::default()));
            #[cfg(feature = "tls")]
            if settings.tls.is_some() && !driver.supports_tls() {
                return Err(Error::not_sent(ErrorKind::Unsupported, "this driver has no TLS"));
            }
            #[cfg(feature = "sasl")]
            if settings.sasl.is_some() && !driver.supports_sasl() {
                return Err(Error::not_sent(ErrorKind::Unsupported, "this driver has no SASL"));
            }
            return Ok(Client::start(
                ClientCore::new(settings, self.retry_policy, self.auth),
                driver,
            ));
        };
        Err(Error::not_sent(ErrorKind::InvalidArgument, flaw))
    }

    /// Starts the client and waits for its first connection.
    ///
    /// # Errors
    /// Those of [`start`](Self::start) and [`Client::wait_until_connected`], and
    /// [`ErrorKind::ChrootMissing`].
    pub async fn connect(self) -> Result<Client> {
        let client = self.start()?;
        let deadline = Deadline::after(client.settings().connection_timeout);
        client.wait_until_connected(deadline).await?;
        let chroot = &client.settings().chroot;
        if !chroot.is_root() {
            let exists = |session: crate::Session| session.exists(&ZPath::root());
            match client.retry().deadline(deadline).run(exists).await {
                Ok(None) => {
                    let error = Error::not_sent(ErrorKind::ChrootMissing, "create it first");
                    return Err(error.with_path(chroot.clone()));
                }
                // `NoAuth` comes from the node's own ACL, so it shows that the chroot exists.
                Err(error) if error.kind() != ErrorKind::NoAuth => return Err(error),
                Ok(Some(_)) | Err(_) => {}
            }
        }
        Ok(client)
    }
}

/// Awaiting the builder is the same as awaiting [`connect`](ClientBuilder::connect).
impl IntoFuture for ClientBuilder {
    type Output = Result<Client>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.connect())
    }
}
