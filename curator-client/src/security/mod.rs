//! TLS and SASL, for ZooKeeper servers and bookies alike.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | `Tls` and `Pem` |
//! | `sasl` | `Sasl`, with DIGEST-MD5 |
//! | `kerberos` | `Kerberos`, through the system's GSSAPI library |

#[cfg(feature = "sasl")]
mod digest_md5;
#[cfg(feature = "kerberos")]
mod kerberos;
#[cfg(feature = "tls")]
mod pem;
#[cfg(feature = "sasl")]
pub(crate) mod sasl;
#[cfg(feature = "sasl")]
pub(crate) mod step;
#[cfg(feature = "tls")]
mod tls;

#[cfg(feature = "kerberos")]
pub use self::kerberos::Kerberos;
#[cfg(feature = "tls")]
pub use self::pem::Pem;
#[cfg(feature = "sasl")]
pub use self::sasl::Sasl;
#[cfg(feature = "tls")]
pub use self::tls::Tls;

/// The error for a server that rejects the client's credentials, or whose own the client rejects.
#[cfg(any(feature = "tls", feature = "sasl"))]
pub(crate) fn refusal(cause: impl Into<String>) -> crate::Error {
    crate::Error::not_sent(crate::ErrorKind::Authentication, cause)
}
