//! The way in for fuzzers to decoders that are private. A panic is a finding.

use bytes::Bytes;

use crate::admin::Cookie;
use crate::model::entry::Seal;
use crate::{DigestType, Layout, LedgerId, LedgerMetadata, bookie};

/// Reads the input as a bookie's reply in both protocols, as an entry and as an explicit LAC.
pub fn bookie(input: &[u8]) {
    let input = Bytes::copy_from_slice(input);
    bookie::decode_in_both_protocols(&input);
    for digest in [DigestType::Crc32, DigestType::Crc32c, DigestType::Hmac, DigestType::Dummy] {
        let seal = Seal::new(LedgerId(0), digest, b"");
        _ = seal.verify_explicit_lac(&input);
        if let Ok(entry) = seal.verify_any(input.clone()) {
            assert!(entry.confirmed() <= entry.number());
            assert!(input.ends_with(entry.payload()));
        }
    }
}

/// Reads the input as ledger metadata of each version, which must survive being written back, and
/// as a layout and a cookie.
pub fn metadata(input: &[u8]) {
    for version in [b"2\n", b"3\n"] {
        let stored = [b"BookieMetadataFormatVersion\t", &version[..], input].concat();
        if let Ok(metadata) = LedgerMetadata::decode(LedgerId(0), &stored) {
            assert_eq!(LedgerMetadata::decode(LedgerId(0), &metadata.encode()), Ok(metadata));
        }
    }
    _ = (Layout::decode(input), Cookie::decode(input));
}
