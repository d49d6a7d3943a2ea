//! How values are stored.

use crate::{BoxError, Bytes};

/// What a [`Shared`](super::Shared) or an [`Atomic`](super::Atomic) can hold.
pub trait Value: Clone + Send + Sync + 'static {
    /// The node's data for this value.
    fn encode(&self) -> Bytes;

    /// The value that a node's data stands for.
    ///
    /// # Errors
    /// What is wrong with the data. Callers see it as the source of an
    /// [`InvalidData`](crate::ErrorKind::InvalidData) error.
    fn decode(data: Bytes) -> Result<Self, BoxError>;
}

impl Value for Bytes {
    fn encode(&self) -> Bytes {
        self.clone()
    }

    fn decode(data: Bytes) -> Result<Self, BoxError> {
        Ok(data)
    }
}

/// A [`Value`] that can be counted with: `i32` or `i64`.
pub trait Integer: Value + Copy + Default + Into<i64> {
    /// The largest value.
    const MAX: Self;

    /// The low bits of `wide`.
    fn wrapping_from(wide: i64) -> Self;
}

macro_rules! integer {
    ($type:ty) => {
        impl Integer for $type {
            const MAX: Self = Self::MAX;

            fn wrapping_from(wide: i64) -> Self {
                wide as Self
            }
        }

        /// Big-endian, as in Java. Data of any other length is an error. Java ignores extra bytes
        /// instead, and so silently reads half of a long as an int.
        impl Value for $type {
            fn encode(&self) -> Bytes {
                Bytes::copy_from_slice(&self.to_be_bytes())
            }

            fn decode(data: Bytes) -> Result<Self, BoxError> {
                let (size, found) = (size_of::<Self>(), data.len());
                let bytes = data[..].try_into().map_err(|_| {
                    format!("expected a binary integer of {size} bytes, found {found} bytes")
                })?;
                Ok(Self::from_be_bytes(bytes))
            }
        }
    };
}

integer!(i32);
integer!(i64);
