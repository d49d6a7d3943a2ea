//! How values become a node's data.

mod merge;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{BoxError, Bytes};

/// Turns values into a node's data and back. It runs before compression and after decompression.
///
/// ```
/// use curator_framework::{BoxError, Bytes, Codec};
///
/// struct BigEndian;
///
/// impl Codec<u64> for BigEndian {
///     fn encode(&self, value: &u64) -> Result<Bytes, BoxError> {
///         Ok(Bytes::copy_from_slice(&value.to_be_bytes()))
///     }
///
///     fn decode(&self, data: &[u8]) -> Result<u64, BoxError> {
///         Ok(u64::from_be_bytes(data.try_into()?))
///     }
/// }
/// ```
#[doc(alias = "ModelSerializer")]
pub trait Codec<T>: Send + Sync + 'static {
    /// The data that stands for `value`.
    fn encode(&self, value: &T) -> Result<Bytes, BoxError>;

    /// The value that `data` stands for. Anybody may have written it, and it may be empty.
    fn decode(&self, data: &[u8]) -> Result<T, BoxError>;

    /// The data to write when an [update](crate::TypedNode::update) has changed the value to
    /// `value`. `stored` is the data that the old value was decoded from.
    ///
    /// If `stored` can hold information that a `T` does not, such as unknown fields, carry it over
    /// here. By default this calls [`encode`](Self::encode).
    fn encode_update(&self, value: &T, stored: &[u8]) -> Result<Bytes, BoxError> {
        _ = stored;
        self.encode(value)
    }
}

/// Compact JSON in UTF-8, through serde. This is the default.
///
/// An update keeps the stored fields that `T` does not know, at any depth. So an old program does
/// not erase what a newer one wrote. Such a field is removed only when the object that holds it is
/// removed.
///
/// To do that in a list, each new item must be matched with a stored one. An unchanged item matches
/// itself. A changed item is matched by a field whose value no other item has, or else by its
/// position.
#[doc(alias = "JacksonModelSerializer")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json;

impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Bytes, BoxError> {
        Ok(serde_json::to_vec(value)?.into())
    }

    fn decode(&self, data: &[u8]) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(without_bom(data))?)
    }

    fn encode_update(&self, value: &T, stored: &[u8]) -> Result<Bytes, BoxError> {
        let as_known = |json: &str| serde_json::to_string(&serde_json::from_str::<T>(json)?);
        let stored = String::from_utf8_lossy(without_bom(stored));
        Ok(merge::keep_unknown(&stored, &serde_json::to_string(value)?, as_known)?.into())
    }
}

/// `json` without the byte order mark that editors on Windows put before it.
pub(crate) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}
