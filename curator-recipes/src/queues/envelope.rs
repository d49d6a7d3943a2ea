//! The format of an item's node in every queue but the simple one.
//!
//! It is `00 01 00 01`; then for each item `01`, a 4-byte length and the bytes; then `02`.
//!
//! ```
//! use curator_recipes::Bytes;
//! use curator_recipes::queues::envelope;
//!
//! let node = envelope::encode(&[Bytes::from("hi")])?;
//! assert_eq!(node, b"\x00\x01\x00\x01\x01\x00\x00\x00\x02hi\x02"[..]);
//! assert_eq!(envelope::decode(&node)?, ["hi"]);
//! # Ok::<(), curator_recipes::Error>(())
//! ```

use crate::{Bytes, Error, ErrorKind, Outcome, Result};

const VERSION: [u8; 4] = [0, 1, 0, 1];
const ITEM: u8 = 1;
const END: u8 = 2;

/// The node that holds `items`.
///
/// # Errors
/// [`ErrorKind::TooLarge`] for an item of 2 GiB or more.
pub fn encode(items: &[Bytes]) -> Result<Bytes> {
    let mut node = VERSION.to_vec();
    for item in items {
        let too_large = ErrorKind::TooLarge { size: item.len(), limit: i32::MAX as usize };
        let length =
            i32::try_from(item.len()).map_err(|_| Error::new(too_large, Outcome::NotSent))?;
        node.push(ITEM);
        node.extend_from_slice(&length.to_be_bytes());
        node.extend_from_slice(item);
    }
    node.push(END);
    Ok(node.into())
}

/// The items in `node`, which share its memory.
///
/// # Errors
/// [`ErrorKind::InvalidData`], saying what is wrong. Bytes after the end count as wrong: Java
/// ignores them, but they would be lost with the node.
pub fn decode(node: &Bytes) -> Result<Vec<Bytes>> {
    let invalid = |flaw| Error::not_sent(ErrorKind::InvalidData, format!("the envelope {flaw}"));
    let mut rest = node.strip_prefix(&VERSION).ok_or_else(|| invalid("lacks its header"))?;
    let mut items = Vec::new();
    loop {
        match rest {
            [END] => return Ok(items),
            [END, ..] => return Err(invalid("goes on after its end")),
            [ITEM, a, b, c, d, tail @ ..] => {
                let length = usize::try_from(i32::from_be_bytes([*a, *b, *c, *d])).ok();
                let split = length.and_then(|length| tail.split_at_checked(length));
                let (item, tail) = split.ok_or_else(|| invalid("has an item that does not fit"))?;
                items.push(node.slice_ref(item));
                rest = tail;
            }
            [] | [ITEM, ..] => return Err(invalid("is cut short")),
            _ => return Err(invalid("has an unknown marker")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_flaw_is_named() {
        let cases: [(&[u8], _); 7] = [
            (b"", "header"),
            (b"\0\x01\0\x01", "cut short"),
            (b"\0\x01\0\x01\x01\0\0", "cut short"),
            (b"\0\x01\0\x01\x01\xff\xff\xff\xff\x02", "does not fit"),
            (b"\0\x01\0\x01\x01\x7f\xff\xff\xff\x02", "does not fit"),
            (b"\0\x01\0\x01\x03", "unknown marker"),
            (b"\0\x01\0\x01\x02\x02", "after its end"),
        ];
        for (node, flaw) in cases {
            let error = decode(&Bytes::from_static(node)).unwrap_err();
            assert!(error.to_string().contains(flaw), "{node:?}: {error}");
        }
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(256))]

        #[test]
        fn items_come_back_and_damage_is_never_misread(
            items in vec(vec(0..4_u8, 0..6).prop_map(Bytes::from), 0..5),
            at in any::<prop::sample::Index>(),
            byte in prop_oneof![0..4_u8, any::<u8>()],
        ) {
            let node = encode(&items).unwrap();
            prop_assert_eq!(decode(&node).unwrap(), items);
            let at = at.index(node.len());
            prop_assert!(decode(&node.slice(..at)).is_err());
            let mut damaged = node.to_vec();
            damaged[at] = byte;
            if let Ok(found) = decode(&damaged.clone().into()) {
                prop_assert_eq!(encode(&found).unwrap(), damaged);
            }
        }
    }
}
