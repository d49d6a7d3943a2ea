//! Certificates that are made when a test runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

use crate::error::{Context, OrPanic};
use crate::process::ScratchDir;
use crate::{BookieSettings, ZooKeeperBuilder};

/// A certificate authority for one test. Its files are removed when it is dropped.
#[derive(Debug)]
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: ScratchDir,
    issued: AtomicUsize,
}

impl Authority {
    /// Makes an authority with this common name.
    pub fn new(name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        let mut params = params(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, key()).expect("a new key can sign");
        let authority = Self { issuer, dir: ScratchDir::new().or_panic(), issued: 0.into() };
        write(&authority.file(), &authority.issuer.pem());
        authority
    }

    /// The PEM file with the authority's certificate.
    pub fn file(&self) -> PathBuf {
        self.dir.path().join("authority.pem")
    }

    /// Issues a certificate with this common name, for these host names and IP addresses. It
    /// returns a PEM file with the certificate and its key.
    pub fn issue(&self, name: impl AsRef<str>, hosts: &[&str]) -> PathBuf {
        let name = name.as_ref();
        self.sign(&params(name, hosts))
    }

    /// Like [`issue`](Self::issue), but the certificate ran out long ago.
    pub fn issue_expired(&self, name: impl AsRef<str>, hosts: &[&str]) -> PathBuf {
        let name = name.as_ref();
        let mut params = params(name, hosts);
        params.not_after = date_time_ymd(2001, 1, 1);
        self.sign(&params)
    }

    /// Issues a client certificate with a role that bookies can list in `authorizedRoles`.
    pub fn issue_role(&self, role: impl AsRef<str>) -> PathBuf {
        let role = role.as_ref();
        let mut params = params(role, &[]);
        params.distinguished_name.push(DnType::OrganizationalUnitName, format!("0:{role}"));
        self.sign(&params)
    }

    fn sign(&self, params: &CertificateParams) -> PathBuf {
        let key = key();
        let certificate = params.signed_by(&key, &self.issuer).expect("the authority can sign");
        let number = self.issued.fetch_add(1, Ordering::Relaxed);
        let file = self.dir.path().join(format!("{number}.pem"));
        write(&file, &(certificate.pem() + &key.serialize_pem()));
        file
    }
}

impl ZooKeeperBuilder {
    /// Opens the [secure port](Self::secure_port) with a certificate for `localhost`, and demands
    /// client certificates from `authority` there.
    pub fn tls(self, authority: &Authority) -> Self {
        self.secure_port()
            .property("ssl.keyStore.location", authority.issue("server", &["localhost"]).display())
            .property("ssl.trustStore.location", authority.file().display())
    }
}

impl BookieSettings {
    /// Registers the bookie as `localhost` with a certificate for that name, and demands a
    /// certificate from `authority` of clients that start TLS.
    pub fn tls(self, authority: &Authority) -> Self {
        let own = authority.issue("bookie", &["localhost"]);
        self.property("advertisedAddress", "localhost")
            .property("tlsProviderFactoryClass", "org.apache.bookkeeper.tls.TLSContextFactory")
            .property("tlsClientAuthentication", true)
            .property("tlsKeyStoreType", "PEM")
            .property("tlsKeyStore", own.display())
            .property("tlsCertificatePath", own.display())
            .property("tlsTrustStoreType", "PEM")
            .property("tlsTrustStore", authority.file().display())
    }
}

fn params(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|&host| host.to_owned()).collect();
    let mut params = CertificateParams::new(hosts).expect("host names are ASCII");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn key() -> KeyPair {
    KeyPair::generate().expect("the system gives random numbers")
}

fn write(file: &Path, text: &str) {
    fs::write(file, text).context("write a certificate").or_panic();
}
