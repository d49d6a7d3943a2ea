//! The way in for fuzzers to decoders that are private. A panic is a finding.

use bytes::Bytes;

use crate::admin::Cookie;
use crate::dlog::Dlsn;
use crate::dlog::format::{Binding, Segment, decode_entry};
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
/// as a layout, a cookie and a rack map.
pub fn metadata(input: &[u8]) {
    for version in [b"2\n", b"3\n"] {
        let stored = [b"BookieMetadataFormatVersion\t", &version[..], input].concat();
        if let Ok(metadata) = LedgerMetadata::decode(LedgerId(0), &stored) {
            assert_eq!(LedgerMetadata::decode(LedgerId(0), &metadata.encode()), Ok(metadata));
        }
    }
    _ = (Layout::decode(input), Cookie::decode(input), bookie::Racks::decode(input));
}

/// Reads the input as each thing that DistributedLog stores. Those that this client writes back
/// must survive that.
pub fn dlog(input: &[u8]) {
    if let Ok(binding) = Binding::decode(&[b"1\nBKDL\n", input].concat()) {
        assert_eq!(Binding::decode(binding.encode().as_bytes()), Ok(binding));
    }
    if let Ok(segment) = Segment::decode("", input) {
        assert_eq!(Segment::decode("", segment.encode().as_bytes()), Ok(segment));
    }
    if let Ok(dlsn) = String::from_utf8_lossy(input).parse::<Dlsn>() {
        assert_eq!(dlsn.to_base64().parse().ok(), Some(dlsn));
    }
    for has_envelope in [true, false] {
        let records = decode_entry(Dlsn::new(1, 0, 0), Bytes::copy_from_slice(input), has_envelope);
        // A set within a compressed entry can rightly be larger than the fuzzer may allocate.
        for record in records.into_iter().flatten().filter(|it| it.plain_length() < 8 << 20) {
            let count = record.count as usize;
            assert!(record.payloads().map_or(count, Iterator::count) == count);
        }
    }
}

/// Reads the input as a bookie's journal, entry log, index, log mark and configuration.
pub fn disk(input: &[u8]) {
    crate::admin::disk::read_as_every_kind(input);
}
