//! Reads certificates and keys as people save them.
//!
//! No message here quotes the input or a parser's error, since either can hold a key.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use bytes::Bytes;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::{Error, ErrorKind, Result};

/// The largest input that is read. A bundle of all public authorities is many times smaller.
const MAX_BYTES: usize = 4 << 20;

const BEGIN: &str = "-----BEGIN ";

/// Where certificates or a private key are, in PEM format.
///
/// Text around the blocks and blocks of other kinds are ignored, so one file can hold both a key
/// and its chain. A key is PKCS#8, PKCS#1 or SEC1, and not encrypted.
#[derive(Clone)]
pub struct Pem(Source);

#[derive(Clone, PartialEq)]
enum Source {
    File(PathBuf),
    Text(Bytes),
}

impl Pem {
    /// A file, which is read again for each new connection.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        // The process may change its directory before the file is next read.
        Self(Source::File(std::path::absolute(&path).unwrap_or(path)))
    }

    /// The text itself, as from a secret store.
    pub fn text(text: impl Into<Vec<u8>>) -> Self {
        Self(Source::Text(text.into().into()))
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// Whether this is a pipe or the like, which gives its content only once.
    pub(super) fn is_stream(&self) -> bool {
        matches!(&self.0, Source::File(path) if path.metadata().is_ok_and(|file| !file.is_file()))
    }

    pub(super) fn read(&self) -> Result<Bytes> {
        let content = match &self.0 {
            Source::Text(text) => text.clone(),
            Source::File(path) => {
                let mut content = Vec::new();
                File::open(path)
                    .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut content))
                    .map_err(|error| self.flaw(format!("cannot be read: {error}")))?;
                content.into()
            }
        };
        if content.len() > MAX_BYTES {
            return Err(self.flaw(format!("is over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        Ok(content)
    }

    pub(super) fn certificates(&self, content: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
        let blocks = self.blocks(content)?;
        let certificates = blocks.iter().filter(|block| block.tag() == "CERTIFICATE");
        let certificates: Vec<_> =
            certificates.map(|block| block.contents().to_vec().into()).collect();
        if certificates.is_empty() {
            return Err(self.lacks("certificate", &blocks));
        }
        Ok(certificates)
    }

    pub(super) fn key(&self, content: &[u8]) -> Result<PrivateKeyDer<'static>> {
        let blocks = self.blocks(content)?;
        let mut keys = blocks.iter().filter_map(|block| {
            let der = block.contents().to_vec();
            match block.tag() {
                "PRIVATE KEY" => Some(PrivateKeyDer::Pkcs8(der.into())),
                "RSA PRIVATE KEY" => Some(PrivateKeyDer::Pkcs1(der.into())),
                "EC PRIVATE KEY" => Some(PrivateKeyDer::Sec1(der.into())),
                _ => None,
            }
        });
        let key = keys.next().ok_or_else(|| self.lacks("private key", &blocks))?;
        if keys.any(|other| other != key) {
            return Err(self.flaw("holds more than one private key"));
        }
        Ok(key)
    }

    fn blocks(&self, content: &[u8]) -> Result<Vec<pem::Pem>> {
        // PEM is ASCII, so dropping all other bytes removes a byte order mark and turns UTF-16 into
        // ASCII. Secret stores and environment variables often write a line break as a literal
        // `\n`.
        let ascii = content.iter().filter(|byte| (1..0x80).contains(*byte));
        let text = ascii.map(|&byte| char::from(byte)).collect::<String>();
        let text = text.replace("\\n", "\n").replace("\\r", "\n");
        let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
        let text = lines.collect::<Vec<_>>().join("\n");

        if text.contains("Proc-Type: 4,ENCRYPTED") || text.contains("BEGIN ENCRYPTED PRIVATE KEY") {
            return Err(self.flaw("holds an encrypted key; decrypt it with `openssl pkey`"));
        }
        let begun = text.matches(BEGIN).count();
        if begun == 0 {
            return Err(self.flaw(match content {
                [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => {
                    "is a Java key store, not PEM; convert it with `keytool -importkeystore \
                     -deststoretype pkcs12` and then `openssl pkcs12 -nodes`"
                }
                [0x30, 0x82, _, _, 2, 1, 3, ..] | [0x30, 0x80, 2, 1, 3, ..] => {
                    "is a PKCS#12 key store, not PEM; convert it with `openssl pkcs12 -nodes`"
                }
                [0x30, 0x81..=0x83, ..] | [0x30, _, 2, 1, ..] => {
                    "is DER, not PEM; convert it with `openssl x509 -inform der` or \
                     `openssl pkey -inform der`"
                }
                _ if text.is_empty() => "is empty",
                _ => "is not PEM: it has no `-----BEGIN` line",
            }));
        }
        // The parser ignores a block that has no end line, so we check that it found every block.
        let blocks = pem::parse_many(&text).ok().filter(|blocks| blocks.len() == begun);
        blocks.ok_or_else(|| self.flaw("has a PEM block that is damaged or cut short"))
    }

    fn lacks(&self, wanted: &str, blocks: &[pem::Pem]) -> Error {
        let is_label = |tag: &&str| {
            tag.len() <= 32 && tag.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | ' '))
        };
        let found = blocks.iter().map(pem::Pem::tag).find(is_label).unwrap_or("unknown");
        self.flaw(format!("holds no {wanted}; its first block is of the kind {found}"))
    }

    pub(super) fn flaw(&self, flaw: impl fmt::Display) -> Error {
        Error::not_sent(ErrorKind::InvalidArgument, format!("{self:?} {flaw}"))
    }
}

impl fmt::Debug for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::File(path) if path.to_string_lossy().contains(BEGIN) => {
                f.write_str("(PEM text in place of a file's name)")
            }
            Source::File(path) => path.fmt(f),
            Source::Text(_) => f.write_str("(PEM text)"),
        }
    }
}
