//! Jute, ZooKeeper's serialisation: big-endian integers, and strings and lists after their length.

use bytes::{Buf, Bytes, BytesMut};

use crate::{Acl, Identity, Node, Permissions, SessionId, Stat, Version, ZPath, Zxid};

/// Bytes that break the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer broke the protocol: {0}")]
pub struct Malformed(pub(crate) &'static str);

/// Where encoded bytes go: a buffer, or a count of them.
pub(crate) trait Sink {
    fn raw(&mut self, bytes: &[u8]);

    fn put(&mut self, value: &(impl Encode + ?Sized)) -> &mut Self
    where
        Self: Sized,
    {
        value.encode(self);
        self
    }
}

impl Sink for BytesMut {
    #[inline]
    fn raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl Sink for usize {
    fn raw(&mut self, bytes: &[u8]) {
        *self += bytes.len();
    }
}

pub(crate) trait Encode {
    fn encode(&self, out: &mut impl Sink);
}

pub(crate) trait Decode: Sized {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed>;
}

/// Reads the next value, of whatever type is wanted.
pub(crate) fn take<T: Decode>(input: &mut Bytes) -> Result<T, Malformed> {
    T::decode(input)
}

const SHORT: Malformed = Malformed("a message ends early");

macro_rules! integer {
    ($($type:ty => $get:ident),*) => {$(
        impl Encode for $type {
            fn encode(&self, out: &mut impl Sink) {
                out.raw(&self.to_be_bytes());
            }
        }

        impl Decode for $type {
            fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
                input.$get().map_err(|_| SHORT)
            }
        }
    )*};
}

integer!(u8 => try_get_u8, i32 => try_get_i32, u32 => try_get_u32, i64 => try_get_i64);

impl Encode for bool {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&u8::from(*self));
    }
}

impl Decode for bool {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(take::<u8>(input)? != 0)
    }
}

/// A length. A length over `i32::MAX` is clamped. That does no harm, because a request of that size
/// is only measured, and then refused.
impl Encode for usize {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&i32::try_from(*self).unwrap_or(i32::MAX));
    }
}

/// Reads the length of a string or a list, which cannot exceed what is left. Null counts as empty.
fn length(input: &mut Bytes) -> Result<usize, Malformed> {
    match take::<i32>(input)? {
        -1 => Ok(0),
        length => usize::try_from(length).ok().filter(|&length| length <= input.len()).ok_or(SHORT),
    }
}

fn text<T>(input: &mut Bytes, convert: impl FnOnce(&str) -> T) -> Result<T, Malformed> {
    let length = length(input)?;
    let text = str::from_utf8(&input[..length]).map_err(|_| Malformed("a string is not UTF-8"))?;
    let value = convert(text);
    input.advance(length);
    Ok(value)
}

impl Encode for Bytes {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.len()).raw(self);
    }
}

impl Decode for Bytes {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        /// A slice of the read buffer keeps the whole buffer in memory, so smaller data is copied.
        const SHARE_FROM: usize = 32 << 10;
        let length = length(input)?;
        if length >= SHARE_FROM {
            return Ok(input.split_to(length));
        }
        let data = Bytes::copy_from_slice(&input[..length]);
        input.advance(length);
        Ok(data)
    }
}

impl Encode for str {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.len()).raw(self.as_bytes());
    }
}

impl Encode for String {
    fn encode(&self, out: &mut impl Sink) {
        out.put(self.as_str());
    }
}

impl Decode for String {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        text(input, str::to_owned)
    }
}

impl Encode for ZPath {
    fn encode(&self, out: &mut impl Sink) {
        out.put(self.as_str());
    }
}

impl Decode for ZPath {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        text(input, |path| ZPath::new(path))?.map_err(|_| Malformed("a path is invalid"))
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.len());
        self.iter().for_each(|item| item.encode(out));
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        // Memory is allocated as items are read, so a false length cannot make us allocate much.
        (0..length(input)?).map(|_| take(input)).collect()
    }
}

impl Encode for Version {
    fn encode(&self, out: &mut impl Sink) {
        out.put(match self {
            Self::Any => &-1,
            Self::Exactly(version) => version,
        });
    }
}

impl Decode for Version {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        take(input).map(|version| if version == -1 { Self::Any } else { Self::Exactly(version) })
    }
}

impl Encode for Acl {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.permissions.bits()).put(&self.identity);
    }
}

impl Decode for Acl {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(Self::new(Permissions::from_bits_retain(take(input)?), take(input)?))
    }
}

impl Encode for Identity {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&*self.scheme).put(&*self.id);
    }
}

impl Decode for Identity {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(Self::new(take::<String>(input)?, take::<String>(input)?))
    }
}

impl Decode for Zxid {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        take(input).map(Self)
    }
}

impl Encode for Stat {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.czxid.0).put(&self.mzxid.0).put(&self.ctime).put(&self.mtime);
        out.put(&self.version).put(&self.cversion).put(&self.aversion);
        out.put(&self.ephemeral_owner.map_or(0, |owner| owner.0));
        out.put(&self.data_length).put(&self.num_children).put(&self.pzxid.0);
    }
}

impl Decode for Stat {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(Self {
            czxid: take(input)?,
            mzxid: take(input)?,
            ctime: take(input)?,
            mtime: take(input)?,
            version: take(input)?,
            cversion: take(input)?,
            aversion: take(input)?,
            ephemeral_owner: Some(SessionId(take(input)?)).filter(|owner| owner.0 != 0),
            data_length: take(input)?,
            num_children: take(input)?,
            pzxid: take(input)?,
        })
    }
}

impl Encode for Node {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&self.data).put(&self.stat);
    }
}

impl Decode for Node {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(Self { data: take(input)?, stat: take(input)? })
    }
}
