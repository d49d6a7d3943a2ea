//! Entries as bookies store them. Java clients depend on this layout:
//! ledger id, entry id, last add confirmed, ledger length (each an `i64`), digest, payload.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

use crate::model::digest::{Digester, MasterKey};
use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieError, DigestType, EntryId, LedgerId};

const HEADER_LEN: usize = 32;
const LAC_HEADER_LEN: usize = 16;

/// An entry that was read from a ledger, with its digest verified.
///
/// It shares the buffer that it arrived in. Copy the payload if a few entries out of many are to
/// be kept for long.
#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    stored: Bytes,
    payload_at: usize,
}

impl Entry {
    /// The entry's position in its ledger.
    pub fn id(&self) -> EntryId {
        EntryId::at(self.number())
    }

    /// The bytes that were appended.
    pub fn payload(&self) -> &[u8] {
        &self.stored[self.payload_at..]
    }

    /// The bytes that were appended, without a copy.
    pub fn into_payload(mut self) -> Bytes {
        self.stored.advance(self.payload_at);
        self.stored
    }

    /// The payload bytes in the ledger up to and including this entry.
    pub fn ledger_length(&self) -> u64 {
        self.field(3).max(0).cast_unsigned()
    }

    pub(crate) fn number(&self) -> i64 {
        self.field(1)
    }

    /// The writer's last add confirmed when it sent this entry.
    ///
    /// When Java's autorecovery copies an entry, it writes the last add confirmed of that later
    /// time into the copy. That value can exceed the entry's own id, so it is capped there.
    pub(crate) fn confirmed(&self) -> i64 {
        self.field(2).min(self.number())
    }

    pub(crate) fn stored_len(&self) -> usize {
        self.stored.len()
    }

    /// The same bytes, ready to be written to another bookie.
    pub(crate) fn into_sealed(self) -> Sealed {
        let mut head = [0; Sealed::MAX_HEAD];
        head[..self.payload_at].copy_from_slice(&self.stored[..self.payload_at]);
        Sealed { head, head_len: self.payload_at, payload: self.into_payload() }
    }

    fn field(&self, index: usize) -> i64 {
        (&self.stored[index * 8..]).get_i64()
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").field("id", &self.id()).field("len", &self.payload().len()).finish()
    }
}

/// An entry on its way to bookies. All replicas share the caller's payload.
#[derive(Clone)]
pub(crate) struct Sealed {
    head: [u8; Self::MAX_HEAD],
    head_len: usize,
    pub(crate) payload: Bytes,
}

impl Sealed {
    const MAX_HEAD: usize = HEADER_LEN + DigestType::MAX_LEN;

    /// Everything before the payload.
    pub(crate) fn head(&self) -> &[u8] {
        &self.head[..self.head_len]
    }

    pub(crate) fn number(&self) -> i64 {
        (&self.head[8..]).get_i64()
    }

    pub(crate) fn ledger_length(&self) -> u64 {
        (&self.head[24..]).get_i64().max(0).cast_unsigned()
    }

    pub(crate) fn stored_len(&self) -> usize {
        self.head_len + self.payload.len()
    }
}

/// Puts the header and digest on the entries of one ledger, which we call *sealing*, and verifies
/// them.
#[derive(Clone)]
pub(crate) struct Seal {
    ledger: LedgerId,
    digester: Digester,
    pub(crate) key: MasterKey,
}

impl Seal {
    pub(crate) fn new(ledger: LedgerId, digest: DigestType, password: &[u8]) -> Self {
        Self { ledger, digester: Digester::new(digest, password), key: MasterKey::new(password) }
    }

    pub(crate) fn entry(&self, id: i64, confirmed: i64, length: u64, payload: Bytes) -> Sealed {
        let mut head = [0; Sealed::MAX_HEAD];
        let head_len = HEADER_LEN + self.digester.len();
        let (header, digest) = head[..head_len].split_at_mut(HEADER_LEN);
        let mut fields = &mut *header;
        for field in [self.ledger.wire(), id, confirmed, length.cast_signed()] {
            fields.put_i64(field);
        }
        self.digester.write(header, &payload, digest);
        Sealed { head, head_len, payload }
    }

    /// Verifies an entry of this ledger, whatever its id.
    pub(crate) fn verify_any(&self, stored: Bytes) -> Result<Entry, BookieError> {
        self.check(&stored, HEADER_LEN)?;
        let entry = Entry { stored, payload_at: HEADER_LEN + self.digester.len() };
        let plausible = (0..MAX_ENTRY_ID).contains(&entry.number())
            && (-1..MAX_ENTRY_ID).contains(&entry.field(2));
        if plausible { Ok(entry) } else { Err(BookieError::Corrupt) }
    }

    /// Verifies that `stored` is entry `id` of this ledger.
    pub(crate) fn verify(&self, id: i64, stored: Bytes) -> Result<Entry, BookieError> {
        let entry = self.verify_any(stored)?;
        if entry.number() == id { Ok(entry) } else { Err(BookieError::Corrupt) }
    }

    /// The record by which an idle writer tells bookies its last add confirmed.
    pub(crate) fn explicit_lac(&self, confirmed: i64) -> Bytes {
        let mut body = [self.ledger.wire().to_be_bytes(), confirmed.to_be_bytes()].concat();
        body.resize(LAC_HEADER_LEN + self.digester.len(), 0);
        let (header, digest) = body.split_at_mut(LAC_HEADER_LEN);
        self.digester.write(header, &[], digest);
        body.into()
    }

    pub(crate) fn verify_explicit_lac(&self, body: &[u8]) -> Result<i64, BookieError> {
        self.check(body, LAC_HEADER_LEN)?;
        Some((&body[8..]).get_i64())
            .filter(|confirmed| (-1..MAX_ENTRY_ID).contains(confirmed))
            .ok_or(BookieError::Corrupt)
    }

    fn check(&self, stored: &[u8], header_len: usize) -> Result<(), BookieError> {
        let (header, rest) = stored.split_at_checked(header_len).ok_or(BookieError::Corrupt)?;
        let (digest, payload) =
            rest.split_at_checked(self.digester.len()).ok_or(BookieError::Corrupt)?;
        let sound = header.starts_with(&self.ledger.wire().to_be_bytes())
            && self.digester.matches(header, payload, digest);
        if sound { Ok(()) } else { Err(BookieError::Corrupt) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hex(bytes: &[u8]) -> String {
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn hello(digest: DigestType) -> (Seal, Vec<u8>) {
        let seal = Seal::new(LedgerId(1), digest, b"");
        let sealed = seal.entry(0, -1, 5, "hello".into());
        (seal, [sealed.head(), &sealed.payload].concat())
    }

    #[test]
    fn digests_match_the_known_vectors() {
        for (digest, expected) in [
            (DigestType::Crc32, "0000000030a56872"),
            (DigestType::Crc32c, "e3a5f74d"),
            (DigestType::Hmac, "00107b7f219e26462e04e16e6e7a7f41e046e090"),
            (DigestType::Dummy, ""),
        ] {
            let (seal, stored) = hello(digest);
            assert_eq!(hex(&stored[HEADER_LEN..stored.len() - 5]), expected);
            assert_eq!(hex(&seal.key.0), "850bf1071c5e3d8c24235676f8816ae0cbe2f14f");
            assert_eq!(seal.verify(0, stored.into()).unwrap().payload(), b"hello");
            assert_eq!(seal.verify_explicit_lac(&seal.explicit_lac(7)), Ok(7));
        }
    }

    #[test]
    fn any_flipped_or_missing_byte_is_noticed() {
        for digest in [DigestType::Crc32, DigestType::Crc32c, DigestType::Hmac] {
            let (seal, stored) = hello(digest);
            for at in 0..stored.len() {
                let mut flipped = stored.clone();
                flipped[at] ^= 1;
                assert_eq!(seal.verify(0, flipped.into()), Err(BookieError::Corrupt));
                assert_eq!(seal.verify(0, stored[..at].to_vec().into()), Err(BookieError::Corrupt));
            }
        }
    }

    #[test]
    fn a_copy_that_java_has_sealed_anew_is_sound() {
        let seal = Seal::new(LedgerId(1), DigestType::Crc32, b"");
        let sealed = seal.entry(3, 199, 5, "hello".into());
        let copy = seal.verify(3, [sealed.head(), &sealed.payload].concat().into()).unwrap();
        assert_eq!((copy.payload(), copy.confirmed()), (&b"hello"[..], 3));
    }

    #[test]
    fn a_sound_entry_from_elsewhere_is_refused() {
        let (seal, stored) = hello(DigestType::Dummy);
        assert_eq!(seal.verify(1, stored.clone().into()), Err(BookieError::Corrupt));
        let other = Seal::new(LedgerId(2), DigestType::Dummy, b"");
        assert_eq!(other.verify(0, stored.into()), Err(BookieError::Corrupt));
    }
}
