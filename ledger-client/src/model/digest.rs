//! What a ledger's password turns into: the digest on each entry, and the key that bookies check.

use std::fmt;

use hmac::{Hmac, Mac};
use sha1::{Digest as _, Sha1};

/// The check that each entry carries. Readers always verify it; bookies never do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DigestType {
    /// IEEE CRC-32, the default here as in Java.
    #[default]
    Crc32,
    /// Castagnoli CRC-32.
    Crc32c,
    /// HMAC-SHA1, keyed by the ledger's password.
    #[doc(alias = "MAC")]
    Hmac,
    /// No check: a damaged payload goes unnoticed.
    Dummy,
}

impl DigestType {
    /// The bytes that the longest digest takes.
    pub(crate) const MAX_LEN: usize = 20;

    /// The bytes that the digest takes in an entry. Java stores CRC-32 as a `long`.
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Crc32 => 8,
            Self::Crc32c => 4,
            Self::Hmac => Self::MAX_LEN,
            Self::Dummy => 0,
        }
    }
}

/// What a bookie demands before it lets anyone add to a ledger or fence it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MasterKey(pub(crate) [u8; 20]);

impl MasterKey {
    pub(crate) fn new(password: &[u8]) -> Self {
        Self(Sha1::new_with_prefix("ledger").chain_update(password).finalize().into())
    }
}

impl fmt::Debug for MasterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MasterKey(..)")
    }
}

/// Computes the digests of one ledger.
#[derive(Clone)]
pub(crate) struct Digester {
    kind: DigestType,
    mac: Hmac<Sha1>,
}

impl Digester {
    pub(crate) fn new(kind: DigestType, password: &[u8]) -> Self {
        let key = Sha1::new_with_prefix("mac").chain_update(password).finalize();
        Self { kind, mac: Hmac::new_from_slice(&key).expect("HMAC takes keys of any length") }
    }

    pub(crate) fn len(&self) -> usize {
        self.kind.len()
    }

    /// Writes the digest of `header` and `payload` to `out`, which is [`Self::len`] bytes long.
    pub(crate) fn write(&self, header: &[u8], payload: &[u8], out: &mut [u8]) {
        match self.kind {
            DigestType::Crc32 => {
                let mut crc = crc32fast::Hasher::new();
                crc.update(header);
                crc.update(payload);
                out.copy_from_slice(&u64::from(crc.finalize()).to_be_bytes());
            }
            DigestType::Crc32c => {
                let crc = crc32c::crc32c_append(crc32c::crc32c(header), payload);
                out.copy_from_slice(&crc.to_be_bytes());
            }
            DigestType::Hmac => {
                let mac = self.mac.clone().chain_update(header).chain_update(payload);
                out.copy_from_slice(&mac.finalize().into_bytes());
            }
            DigestType::Dummy => {}
        }
    }

    pub(crate) fn matches(&self, header: &[u8], payload: &[u8], digest: &[u8]) -> bool {
        let expected = &mut [0; DigestType::MAX_LEN][..self.len()];
        self.write(header, payload, expected);
        expected == digest
    }
}
