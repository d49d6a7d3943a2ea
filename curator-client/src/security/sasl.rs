//! SASL authentication, independent of the protocol that carries its tokens.

use std::fmt;
use std::sync::Arc;

use super::step::{Service, Step};
#[cfg(feature = "kerberos")]
use super::{Kerberos, kerberos};
use super::{digest_md5, refusal};
use crate::{Error, Result};

/// Credentials for SASL. The client proves them on every connection before any request, and the
/// server must prove itself in turn.
///
/// SASL encrypts nothing, and does not protect the connection afterwards. TLS does.
///
/// ```no_run
/// use curator_client::Client;
/// use curator_client::security::Sasl;
///
/// # async fn run(password: &str) -> curator_client::Result<()> {
/// let sasl = Sasl::digest_md5("billing", password);
/// let client = Client::builder("zk1,zk2,zk3").sasl(sasl).connect().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Sasl(Mechanism);

#[derive(Clone, Debug)]
enum Mechanism {
    DigestMd5(Arc<digest_md5::Login>),
    #[cfg(feature = "kerberos")]
    Kerberos(Kerberos),
}

impl Sasl {
    /// A user and a password from the servers' JAAS file. The password itself is never sent.
    pub fn digest_md5(user: impl Into<String>, password: impl Into<String>) -> Self {
        let login = digest_md5::Login { user: user.into(), password: password.into() };
        Self(Mechanism::DigestMd5(Arc::new(login)))
    }

    /// Kerberos, which SASL calls GSSAPI.
    #[cfg(feature = "kerberos")]
    pub fn kerberos(kerberos: Kerberos) -> Self {
        Self(Mechanism::Kerberos(kerberos))
    }

    /// The user name, if we know it. With Kerberos, the servers derive it from the principal by
    /// their own rules.
    pub(crate) fn user(&self) -> Option<&str> {
        match &self.0 {
            Mechanism::DigestMd5(login) => Some(&login.user),
            #[cfg(feature = "kerberos")]
            Mechanism::Kerberos(_) => None,
        }
    }

    /// Begins to authenticate to `host`, and returns the first token to send.
    ///
    /// # Errors
    /// [`Authentication`](crate::ErrorKind::Authentication) if Kerberos gives no ticket.
    #[doc(hidden)]
    pub async fn start(&self, service: Service, host: &str) -> Result<(Conversation, Vec<u8>)> {
        tracing::trace!(?service, host, "authenticating with SASL");
        let (state, token) = match &self.0 {
            Mechanism::DigestMd5(login) => {
                // The servers have these names built in.
                let uri = match service {
                    Service::ZooKeeper => "zookeeper/zk-sasl-md5",
                    Service::Bookie => "bookkeeper/bookkeeper",
                };
                (State::DigestMd5(digest_md5::Exchange::new(login.clone(), uri)?), Vec::new())
            }
            #[cfg(feature = "kerberos")]
            Mechanism::Kerberos(kerberos) => {
                let (exchange, token) = kerberos.start(service, host).await?;
                (State::Kerberos(exchange), token)
            }
        };
        Ok((Conversation(state), token))
    }
}

/// The client's side of one authentication. It ends or fails within three steps.
pub struct Conversation(State);

enum State {
    DigestMd5(digest_md5::Exchange),
    #[cfg(feature = "kerberos")]
    Kerberos(kerberos::Exchange),
}

impl Conversation {
    /// Takes the server's token.
    ///
    /// # Errors
    /// [`Authentication`](crate::ErrorKind::Authentication) if the token is malformed, or the
    /// server has not proven itself.
    pub fn step(&mut self, token: &[u8]) -> Result<Step> {
        match &mut self.0 {
            State::DigestMd5(exchange) => exchange.step(token),
            #[cfg(feature = "kerberos")]
            State::Kerberos(exchange) => exchange.step(token),
        }
    }

    /// The error for a server that has refused the last token. Servers never say why, so it names
    /// the usual causes at this step.
    pub fn refused(&self) -> Error {
        refusal(match &self.0 {
            State::DigestMd5(exchange) => exchange.why_refused(),
            #[cfg(feature = "kerberos")]
            State::Kerberos(exchange) => exchange.why_refused(),
        })
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").finish_non_exhaustive()
    }
}
