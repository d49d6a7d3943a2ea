//! TLS: the certificates that the client trusts and presents, and the reasons why a handshake
//! fails.

use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_blocking;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, AlertDescription, CertificateError, ClientConfig, RootCertStore};

use super::{Pem, refusal};
use crate::{Error, ErrorKind, Result};

/// Settings for TLS 1.2 and 1.3. One value can serve many clients, of ZooKeeper and of bookies.
///
/// A server's certificate must come from one of the given authorities, and name the host as the
/// connect string or the bookie's registration spells it. This cannot be turned off.
///
/// Files are read again for each new connection, so renewed certificates need no restart. If the
/// files cannot be used, as may happen halfway through a renewal, the last good certificates stay
/// in use.
///
/// Cryptography comes from `ring`, which has no post-quantum key exchange, unless the program has
/// installed another default provider for rustls.
///
/// ```no_run
/// use curator_client::Client;
/// use curator_client::security::{Pem, Tls};
///
/// # async fn run() -> curator_client::Result<()> {
/// let tls = Tls::mutual(Pem::file("ca.pem"), Pem::file("client.pem"), Pem::file("client.key"))?;
/// let client = Client::builder("zk1.example.com:2281").tls(tls).connect().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Tls {
    current: Arc<Mutex<Arc<Material>>>,
    /// Held while the files are read, so that a hanging disk blocks only one thread. The value is
    /// the last problem that was logged, so that it is not logged again for each connection.
    reading: Arc<tokio::sync::Mutex<Option<String>>>,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// Verifies servers against `authorities`, and shows no certificate of its own.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`], naming the file and what is wrong with it.
    pub fn new(authorities: Pem) -> Result<Self> {
        Self::load(vec![authorities])
    }

    /// Verifies servers against `authorities`, and proves who the client is with `key` and the
    /// certificates in `chain`. Those two can be the same file.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`], naming the file and what is wrong with it.
    pub fn mutual(authorities: Pem, chain: Pem, key: Pem) -> Result<Self> {
        Self::load(vec![authorities, chain, key])
    }

    fn load(sources: Vec<Pem>) -> Result<Self> {
        let mut read: Vec<(Pem, Bytes)> = Vec::new();
        for pem in sources {
            // A pipe that holds both the chain and the key can be read only once.
            let earlier = read.iter().find(|(other, _)| other.is_same(&pem));
            let content = earlier.map_or_else(|| pem.read(), |(_, content)| Ok(content.clone()))?;
            read.push((pem, content));
        }
        let material = Arc::new(Material::new(read)?);
        Ok(Self { current: Arc::new(material.into()), reading: Arc::default(), server_name: None })
    }

    /// Expects every server's certificate to name `name` in place of the host that is dialled, as
    /// is needed behind a tunnel.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] unless it is a host name or an IP address.
    pub fn with_server_name(self, name: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        Ok(Self { server_name: Some(server_name(name.trim())?), ..self })
    }

    /// Makes this value and its clones use the certificates and key of `other` for new connections.
    pub fn replace(&self, other: &Self) {
        let material = other.material();
        *self.current.lock() = material;
    }

    /// Whether the client has a certificate, by which servers may know it.
    pub(crate) fn is_mutual(&self) -> bool {
        self.material().identity.is_some()
    }

    fn material(&self) -> Arc<Material> {
        self.current.lock().clone()
    }

    /// Does the TLS handshake with `host` over `stream`. Only the author of a driver needs this.
    ///
    /// # Errors
    /// Pass an error to [`explain`](Self::explain) to learn its cause. Do the same with an error of
    /// the first read: in TLS 1.3, a server rejects the client's certificate only after the client
    /// has finished its handshake.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<S>> {
        let name = self.server_name.clone().map_or_else(|| server_name(host), Ok);
        let name = name.map_err(io::Error::other)?;
        let (tls, logged) = (self.clone(), self.reading.clone().lock_owned().await);
        let (renewal, mut logged) = spawn_blocking(move || (tls.renew(), logged)).await?;
        let flaw = renewal.err().map(|error| error.to_string());
        if let Some(flaw) = flaw.as_ref().filter(|_| flaw != *logged) {
            tracing::warn!(flaw, "keeping the TLS certificates that were read before");
        }
        *logged = flaw;
        drop(logged);
        TlsConnector::from(self.material().config.clone()).connect(name, stream).await
    }

    fn renew(&self) -> Result<()> {
        let old = self.material();
        let read = old.sources.iter().map(|(pem, content)| {
            Ok((pem.clone(), if pem.is_stream() { content.clone() } else { pem.read()? }))
        });
        let sources: Vec<_> = read.collect::<Result<_>>()?;
        if sources.iter().zip(&old.sources).any(|(new, old)| new.1 != old.1) {
            let new = Arc::new(Material::new(sources)?);
            let mut current = self.current.lock();
            // If `replace` was called while we read the files, its certificates are kept.
            if Arc::ptr_eq(&current, &old) {
                *current = new;
                tracing::info!("the TLS certificates were renewed");
            }
        }
        Ok(())
    }

    /// Says why one side refused the other, or `None` if `error` is a mere fault of the network.
    pub fn explain(&self, error: &io::Error) -> Option<Error> {
        use AlertDescription as Alert;
        let error = error.get_ref()?;
        if let Some(bad_name) = error.downcast_ref::<Error>() {
            return Some(bad_name.clone());
        }
        Some(refusal(match error.downcast_ref::<rustls::Error>()? {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => {
                let authorities = &self.material().sources[0].0;
                format!("the server's certificate is not signed by an authority in {authorities:?}")
            }
            rustls::Error::InvalidCertificate(flaw) => format!("the server's {}", describe(flaw)),
            rustls::Error::AlertReceived(Alert::CloseNotify | Alert::UserCanceled) => return None,
            rustls::Error::AlertReceived(
                alert @ (Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateRevoked
                | Alert::CertificateUnknown
                | Alert::UnknownCA
                | Alert::UnsupportedCertificate),
            ) => format!("{} (TLS alert {alert:?})", self.material().why_refused()),
            rustls::Error::AlertReceived(alert @ Alert::HandshakeFailure) => format!(
                "the server has no cipher suite in common with the client, or {} (TLS alert \
                 {alert:?})",
                self.material().why_refused()
            ),
            // This is how a Java server on OpenSSL reports a certificate that it does not trust.
            rustls::Error::AlertReceived(alert @ Alert::InternalError) => format!(
                "the server has failed, or {} (TLS alert {alert:?})",
                self.material().why_refused()
            ),
            other => format!("TLS failed: {other}"),
        }))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tls = f.debug_struct("Tls");
        for (name, (pem, _)) in ["authorities", "chain", "key"].iter().zip(&self.material().sources)
        {
            tls.field(name, pem);
        }
        tls.field("server_name", &self.server_name).finish()
    }
}

fn server_name(host: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(host.to_owned()).map_err(|_| {
        let flaw = format!("no certificate can name {host:?}: it is no host name or IP address");
        Error::not_sent(ErrorKind::InvalidArgument, flaw)
    })
}

/// A phrase that begins with "certificate".
fn describe(flaw: &CertificateError) -> String {
    let text = flaw.to_string();
    let text = if text.starts_with("certificate") { text } else { format!("certificate: {text}") };
    // The text quotes names from the certificate, which could hold control characters for a
    // terminal.
    text.replace(char::is_control, " ")
}

/// The contents of the PEM sources as they were last read, and the rustls configuration built from
/// them.
struct Material {
    /// The authorities, and for mutual TLS the chain and the key.
    sources: Vec<(Pem, Bytes)>,
    config: Arc<ClientConfig>,
    roots: Arc<RootCertStore>,
    identity: Option<Arc<CertifiedKey>>,
}

impl Material {
    fn new(sources: Vec<(Pem, Bytes)>) -> Result<Self> {
        #[expect(deprecated, reason = "a program that wants post-quantum keys installs a provider")]
        let provider = CryptoProvider::get_default()
            .map_or_else(|| Arc::new(ring::default_provider()), Arc::clone);
        let (authorities, content) = &sources[0];
        let mut roots = RootCertStore::empty();
        for certificate in authorities.certificates(content)? {
            roots.add(certificate).map_err(|_| authorities.flaw("holds a damaged certificate"))?;
        }
        let roots = Arc::new(roots);
        let identity = match &sources[1..] {
            [chain, key] => Some(Arc::new(identity(&provider, chain, key)?)),
            _ => None,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::not_sent(ErrorKind::Unsupported, error.to_string()))?
            .with_root_certificates(roots.clone());
        let mut config = match identity.clone().map(SingleCertAndKey::from) {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(identity)),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would skip the checks of both certificates.
        config.resumption = Resumption::disabled();
        Ok(Self { sources, config: Arc::new(config), roots, identity })
    }

    /// The likely reason why the server refused our certificate. A Java server's alert gives no
    /// reason, so we verify the certificate ourselves.
    fn why_refused(&self) -> String {
        use CertificateError as Flaw;
        let Some(identity) = &self.identity else {
            return "the server demands a client certificate, and none is set".into();
        };
        let provider = self.config.crypto_provider().clone();
        let verdict = WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider)
            .build()
            .expect("there is at least one authority")
            .verify_client_cert(&identity.cert[0], &identity.cert[1..], UnixTime::now());
        let cause = match verdict {
            Err(rustls::Error::InvalidCertificate(
                flaw @ (Flaw::ExpiredContext { .. }
                | Flaw::NotValidYetContext { .. }
                | Flaw::InvalidPurposeContext { .. }),
            )) => describe(&flaw),
            _ => "it may not trust the issuer, or may want the client's host named".into(),
        };
        format!("the server refused the client certificate {:?}: {cause}", self.sources[1].0)
    }
}

fn identity(
    provider: &CryptoProvider,
    (chain, chain_content): &(Pem, Bytes),
    (key, key_content): &(Pem, Bytes),
) -> Result<CertifiedKey> {
    let mut certificates = chain.certificates(chain_content)?;
    let signer = provider.key_provider.load_private_key(key.key(key_content)?).map_err(|_| {
        key.flaw(
            "holds a key that is damaged, or not RSA (2048 to 4096 bits), P-256, P-384 or Ed25519",
        )
    })?;
    // TLS needs the key's own certificate first in the chain. We find it by searching for the bytes
    // of the public key, because rustls cannot parse the version 1 certificates that
    // `openssl x509 -req` makes and Java accepts.
    let public = signer.public_key().ok_or_else(|| key.flaw("holds a key with no public half"))?;
    let is_own = |der: &CertificateDer<'_>| der.windows(public.len()).any(|part| *part == *public);
    let own = certificates.iter().position(is_own);
    let own = own.ok_or_else(|| chain.flaw(format!("holds no certificate for the key {key:?}")))?;
    if own + 1 == certificates.len() {
        certificates.reverse();
    } else {
        certificates[..=own].rotate_right(1);
    }
    Ok(CertifiedKey::new(certificates, signer))
}
