//! A Kerberos realm on the loopback interface.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use tokio::net::TcpStream;

use crate::daemon::{Daemon, Options};
use crate::error::{Context, OrPanic, Result};
use crate::login::{Login, quoted};
use crate::process::Process;
use crate::{PATIENCE, Port, java};

const KERBY: &str = "org.apache.kerby:kerb-simplekdc:2.1.0";
const ARGUMENT: &str = "CURATOR_TEST_KDC_ARGUMENT";

/// Apache Kerby's key distribution centre, with a keytab for each of its principals.
#[derive(Debug)]
pub struct Kdc {
    daemon: Daemon,
    principals: Vec<String>,
    _port: Port,
}

impl Kdc {
    /// The realm of all principals.
    pub const REALM: &str = "CURATOR.TEST";

    /// Starts a KDC that knows `principals`, such as `alice` and `zookeeper/localhost`.
    pub async fn start(principals: &[&str]) -> Self {
        Self::try_start(principals).await.or_panic()
    }

    async fn try_start(principals: &[&str]) -> Result<Self> {
        let (port, realm) = (Port::reserve()?, Self::REALM);
        let (address, number) = (port.address(), port.number().to_string());
        let main = [&["Kdc.java", realm, &number], principals].concat();
        let class_path = java::class_path(&[KERBY]).await?;
        let daemon = Daemon::new("the KDC".into(), &class_path, &main, &Options::default())?;
        let config = format!(
            "[libdefaults]\ndefault_realm = {realm}\nudp_preference_limit = 1\n\
             dns_lookup_kdc = false\ndns_lookup_realm = false\ndns_uri_lookup = false\n\
             dns_canonicalize_hostname = false\nrdns = false\nqualify_shortname = \"\"\n\
             [realms]\n{realm} = {{\nkdc = {address}\n}}\n"
        );
        fs::write(daemon.dir().join("krb5.conf"), config).context("write krb5.conf")?;
        fs::write(daemon.dir().join("Kdc.java"), include_str!("Kdc.java"))
            .context("write a KDC")?;
        daemon.launch()?;
        Daemon::wait_for(&[&daemon], || async { TcpStream::connect(address).await.ok().map(drop) })
            .await?;
        let principals = principals.iter().map(|&name| name.to_owned()).collect();
        Ok(Self { daemon, principals, _port: port })
    }

    /// The `krb5.conf` that leads to this KDC and to no other.
    pub fn config(&self) -> PathBuf {
        self.daemon.dir().join("krb5.conf")
    }

    /// The keytab of one of the principals.
    pub fn keytab(&self, principal: impl AsRef<str>) -> PathBuf {
        let principal = principal.as_ref();
        let index = self.principals.iter().position(|known| known == principal);
        self.daemon.dir().join(format!("{}.keytab", index.expect("the KDC has this principal")))
    }

    /// A login for a server that is `principal`.
    pub fn login(&self, principal: impl AsRef<str>) -> Login {
        let principal = principal.as_ref();
        let entry = format!(
            "com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true \
             keyTab={} principal={}",
            quoted(&self.keytab(principal).display().to_string()),
            quoted(&format!("{principal}@{}", Self::REALM)),
        );
        Login::new(&entry, format!("-Djava.security.krb5.conf={}", self.config().display()))
    }

    /// Runs the calling test again in a new process that logs in as `principal`. There,
    /// [`Kdc::argument`] returns `argument`. A new process is needed because GSSAPI reads its
    /// settings from the environment, which a process with threads cannot safely change.
    ///
    /// # Panics
    ///
    /// If the test fails there, or the calling thread is not named after a test.
    pub async fn rerun_as(&self, principal: impl AsRef<str>, argument: impl AsRef<str>) {
        let principal = principal.as_ref();
        let argument = argument.as_ref();
        let mut test = Command::new(env::current_exe().context("find the test").or_panic());
        test.args(["--exact", thread::current().name().unwrap_or_default(), "--nocapture"])
            .env(ARGUMENT, argument)
            .env("KRB5_CONFIG", self.config())
            .env("KRB5_CLIENT_KTNAME", self.keytab(principal))
            .env("KRB5CCNAME", "MEMORY:test");
        let output = Process::run(test, 4 * PATIENCE).await.or_panic();
        assert!(output.status.success() && output.text.contains(" 1 passed"), "{}", output.text);
    }

    /// The argument of [`rerun_as`](Self::rerun_as), if that is what started this process.
    pub fn argument() -> Option<String> {
        env::var(ARGUMENT).ok()
    }
}
