//! How values become a node's data.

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
}

/// Compact JSON in UTF-8, through serde. This is the default.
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
}

/// JSON less the byte order mark that editors on Windows put before it.
pub(crate) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}
