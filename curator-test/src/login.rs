//! The servers' side of SASL.

use std::fs;

use crate::error::{Context, OrPanic};
use crate::{BookieSettings, ScratchDir, ZooKeeperBuilder};

/// A JAAS file that turns SASL on in ZooKeeper servers and bookies. It lasts as long as this does.
#[derive(Debug)]
pub struct Login {
    flags: [String; 2],
    _dir: ScratchDir,
}

impl Login {
    /// A login that admits these users, each with its password, by DIGEST-MD5.
    pub fn digest_md5(users: &[(&str, &str)]) -> Self {
        let users = users.iter().map(|(user, password)| {
            format!(" {}={}", quoted(&format!("user_{user}")), quoted(password))
        });
        let module = "org.apache.zookeeper.server.auth.DigestLoginModule required";
        // ZooKeeper is in FIPS mode by default, which forbids MD5.
        Self::new(
            &format!("{module}{}", users.collect::<String>()),
            "-Dzookeeper.fips-mode=false".into(),
        )
    }

    pub(crate) fn new(entry: &str, flag: String) -> Self {
        let dir = ScratchDir::new().or_panic();
        let file = dir.path().join("jaas.conf");
        let text = format!("Server {{ {entry}; }};\nBookie {{ {entry}; }};\n");
        fs::write(&file, text).context("write a JAAS file").or_panic();
        Self {
            flags: [format!("-Djava.security.auth.login.config={}", file.display()), flag],
            _dir: dir,
        }
    }
}

pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

impl ZooKeeperBuilder {
    /// Lets clients authenticate with SASL.
    pub fn sasl(self, login: &Login) -> Self {
        let provider = "org.apache.zookeeper.server.auth.SASLAuthenticationProvider";
        login.flags.iter().fold(self.property("authProvider.sasl", provider), Self::jvm_flag)
    }
}

impl BookieSettings {
    /// Makes clients authenticate with SASL. Their names must match `allowed`, a regular
    /// expression.
    pub fn sasl(self, login: &Login, allowed: impl AsRef<str>) -> Self {
        let allowed = allowed.as_ref();
        let provider = "org.apache.bookkeeper.sasl.SASLBookieAuthProviderFactory";
        let settings = self
            .property("bookieAuthProviderFactoryClass", provider)
            .property("saslJaasClientAllowedIds", allowed)
            .jvm_flag("-Dzookeeper.sasl.client=false");
        login.flags.iter().fold(settings, Self::jvm_flag)
    }
}
