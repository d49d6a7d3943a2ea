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

    /// The data that takes the place of `stored` when an [update](crate::TypedNode::update) has
    /// changed its value to `value`.
    ///
    /// A codec whose data can hold more than a `T` does should keep that here. By default this is
    /// [`encode`](Self::encode).
    fn encode_update(&self, value: &T, stored: &[u8]) -> Result<Bytes, BoxError> {
        _ = stored;
        self.encode(value)
    }
}

/// Compact JSON in UTF-8, through serde. This is the default.
///
/// An update keeps the fields that `T` lacks, at any depth, so that an old program does not erase
/// what a newer one wrote. They go only with the object that holds them. In a list, an object is
/// recognised by being unchanged, else by a field whose value no other has, else by its position.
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

/// JSON less the byte order mark that editors on Windows put before it.
pub(crate) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}
