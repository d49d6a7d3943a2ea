//! What can be written to a node.

use crate::Bytes;

/// Text or bytes, owned or borrowed. Borrowed ones are copied.
pub trait IntoData {
    /// The bytes.
    fn into_data(self) -> Bytes;
}

impl<T: AsRef<[u8]> + ?Sized> IntoData for &T {
    fn into_data(self) -> Bytes {
        Bytes::copy_from_slice(self.as_ref())
    }
}

impl<const N: usize> IntoData for [u8; N] {
    fn into_data(self) -> Bytes {
        Bytes::copy_from_slice(&self)
    }
}

impl IntoData for Bytes {
    fn into_data(self) -> Bytes {
        self
    }
}

impl IntoData for Vec<u8> {
    fn into_data(self) -> Bytes {
        self.into()
    }
}

impl IntoData for String {
    fn into_data(self) -> Bytes {
        self.into()
    }
}
