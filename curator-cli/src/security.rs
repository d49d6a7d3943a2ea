//! Credentials and TLS. Secrets are never passed as arguments, because `ps` would show them.

use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::{Args, ValueEnum};
use curator_recipes::security::{Pem, Sasl, Tls};
use curator_recipes::{Auth, CuratorBuilder};
use ledger_client::LedgerClientBuilder;

use crate::failure::{Failure, Result};

const MAX_SECRET_BYTES: u64 = 4096;

/// A variable can end in a line break by accident, if it comes from a file with CRLF or was stored
/// with `echo`. Servers accept any digest login, so such a value would silently log in as another
/// identity. It is refused instead.
const LINE_BREAKS: [char; 2] = ['\r', '\n'];

#[derive(Args, Clone)]
#[command(next_help_heading = "Security")]
pub(crate) struct Security {
    /// Log in as this user, with the password in CURATOR_PASSWORD or --password-file
    #[arg(long, global = true, env = "CURATOR_USER", hide_env_values = true, value_name = "NAME")]
    user: Option<String>,

    /// A file that holds the user's password
    #[arg(long, global = true, env = "CURATOR_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,

    /// How to log in [default: digest, if there is a user]
    #[arg(long, global = true, env = "CURATOR_AUTH", hide_env_values = true, ignore_case = true)]
    #[arg(value_name = "KIND")]
    auth: Option<Mechanism>,

    /// Which servers to use SASL or Kerberos with
    #[arg(long, global = true, env = "CURATOR_SASL_FOR", ignore_case = true)]
    #[arg(value_name = "SERVERS", default_value = "all")]
    sasl_for: Servers,

    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "CURATOR_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The client's certificate chain, in PEM
    #[arg(long, global = true, env = "CURATOR_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// The client's private key, in PEM [default: the file of --tls-cert]
    #[arg(long, global = true, env = "CURATOR_TLS_KEY", hide_env_values = true)]
    #[arg(value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// The name to expect in the servers' certificates, instead of their host names
    #[arg(long, global = true, env = "CURATOR_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,

    /// Which servers to use TLS with
    #[arg(long, global = true, env = "CURATOR_TLS_FOR", ignore_case = true)]
    #[arg(value_name = "SERVERS", default_value = "all")]
    tls_for: Servers,

    /// A file that holds the password of ledgers, in place of CURATOR_LEDGER_PASSWORD
    #[arg(long, global = true, env = "CURATOR_LEDGER_PASSWORD_FILE", value_name = "FILE")]
    ledger_password_file: Option<PathBuf>,

    /// The files are read only once for all servers, because a pipe cannot be read twice.
    #[arg(skip)]
    loaded: OnceLock<Result<(Option<Tls>, Login)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Mechanism {
    Digest,
    Sasl,
    Kerberos,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Servers {
    All,
    Zookeeper,
    Bookies,
}

#[derive(Clone)]
enum Login {
    Anonymous,
    Digest(Auth),
    Sasl(Sasl),
}

impl Security {
    pub(crate) fn for_zookeeper(&self, mut builder: CuratorBuilder) -> Result<CuratorBuilder> {
        let (tls, login) = self.load()?;
        if let Some(tls) = tls.filter(|_| self.tls_for != Servers::Bookies) {
            builder = builder.tls(tls);
        }
        Ok(match login {
            Login::Digest(auth) => builder.auth(auth),
            Login::Sasl(sasl) if self.sasl_for != Servers::Bookies => builder.sasl(sasl),
            Login::Sasl(_) | Login::Anonymous => builder,
        })
    }

    pub(crate) fn for_bookies(
        &self,
        mut builder: LedgerClientBuilder,
    ) -> Result<LedgerClientBuilder> {
        let (tls, login) = self.load()?;
        if let Some(tls) = tls.filter(|_| self.tls_for != Servers::Zookeeper) {
            builder = builder.tls(tls);
        }
        Ok(match login {
            Login::Sasl(sasl) if self.sasl_for != Servers::Zookeeper => builder.sasl(sasl),
            Login::Sasl(_) | Login::Digest(_) | Login::Anonymous => builder,
        })
    }

    /// The password of ledgers; empty unless one is given.
    pub(crate) fn ledger_password(&self) -> Result<String> {
        let file = self.ledger_password_file.as_deref();
        Ok(secret(file, "CURATOR_LEDGER_PASSWORD")?.unwrap_or_default())
    }

    fn load(&self) -> Result<(Option<Tls>, Login)> {
        self.loaded.get_or_init(|| Ok((self.tls()?, self.login()?))).clone()
    }

    fn login(&self) -> Result<Login> {
        if self.user.as_ref().is_some_and(|user| user.contains(LINE_BREAKS)) {
            return Err(Failure::usage("the user's name has a line break; remove it"));
        }
        if self.auth == Some(Mechanism::Kerberos) {
            return self.kerberos();
        }
        if self.user.as_ref().is_some_and(|user| user.is_empty() || user.contains(':')) {
            return Err(Failure::usage(
                "--user takes a name alone; put the password in CURATOR_PASSWORD or --password-file",
            ));
        }
        match (&self.user, secret(self.password_file.as_deref(), "CURATOR_PASSWORD")?, self.auth) {
            (None, None, None) => Ok(Login::Anonymous),
            (None, ..) => Err(Failure::usage("to log in, give --user or set CURATOR_USER")),
            (_, None, _) => {
                Err(Failure::usage("to log in, set CURATOR_PASSWORD or give --password-file"))
            }
            (Some(user), Some(password), Some(Mechanism::Sasl)) => {
                Ok(Login::Sasl(Sasl::digest_md5(user, password)))
            }
            (Some(user), Some(password), _) => Ok(Login::Digest(Auth::digest(user, &password))),
        }
    }

    #[cfg(feature = "kerberos")]
    fn kerberos(&self) -> Result<Login> {
        use curator_recipes::security::Kerberos;
        let kerberos = self.user.iter().fold(Kerberos::default(), Kerberos::principal);
        Ok(Login::Sasl(Sasl::kerberos(kerberos)))
    }

    #[cfg(not(feature = "kerberos"))]
    fn kerberos(&self) -> Result<Login> {
        Err(Failure::usage("this curatorctl was built without `--features kerberos`"))
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let tls = match (&self.tls_ca, &self.tls_cert, &self.tls_key) {
            (None, None, None) if self.tls_server_name.is_none() => return Ok(None),
            (None, ..) => {
                return Err(Failure::usage("TLS needs --tls-ca, the authorities to trust"));
            }
            (_, None, Some(_)) => return Err(Failure::usage("--tls-key needs --tls-cert")),
            (Some(ca), None, None) => Tls::new(Pem::file(ca))?,
            (Some(ca), Some(chain), key) => {
                let key = key.as_ref().unwrap_or(chain);
                Tls::mutual(Pem::file(ca), Pem::file(chain), Pem::file(key))?
            }
        };
        Ok(Some(match &self.tls_server_name {
            Some(name) => tls.with_server_name(name)?,
            None => tls,
        }))
    }
}

/// The secret in `file`, or else in `variable`.
fn secret(file: Option<&Path>, variable: &str) -> Result<Option<String>> {
    match (file, env::var(variable)) {
        (Some(file), _) => read_secret(file).map(Some).map_err(|error| {
            Failure::usage(error).about(format_args!("the password file {}", file.display()))
        }),
        (None, Ok(secret)) if secret.trim().is_empty() => Ok(None),
        (None, Ok(secret)) if secret.ends_with(LINE_BREAKS) => {
            Err(Failure::usage(format!("{variable} ends with a line break; remove it")))
        }
        (None, Ok(secret)) => Ok(Some(secret)),
        (None, Err(VarError::NotPresent)) => Ok(None),
        (None, Err(VarError::NotUnicode(_))) => {
            Err(Failure::usage(format!("{variable} is not UTF-8")))
        }
    }
}

/// Reads the only line of a file, ignoring a byte order mark and blank lines.
fn read_secret(file: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(file)?.take(MAX_SECRET_BYTES + 1))?;
    let lines = text.trim_start_matches('\u{feff}').split(LINE_BREAKS);
    let mut lines = lines.filter(|line| !line.trim().is_empty());
    let line = lines.next().unwrap_or_default();
    let flaw = if text.len() as u64 > MAX_SECRET_BYTES {
        "it is larger than 4 KiB"
    } else if line.is_empty() {
        "it is empty"
    } else if lines.next().is_some() {
        "it has more than one line"
    } else if line.trim() != line {
        "it begins or ends with white space; if that is meant, use the environment variable"
    } else if line.contains(char::is_control) {
        "it has control characters; save it as plain UTF-8"
    } else {
        return Ok(line.into());
    };
    Err(io::Error::other(flaw))
}
