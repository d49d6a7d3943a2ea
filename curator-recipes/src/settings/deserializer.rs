//! Reads a tree of nodes as one serde value.
//!
//! The type decides what a node's text means: `8080` is a number to a `u16`, and text to a `String`.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, MapDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

use crate::cache::Snapshot;
use crate::{Error, ErrorKind, Result, ZPath};

/// How deep a value may be nested, which bounds the stack.
const MAX_DEPTH: usize = 64;

pub(super) fn decode<T: DeserializeOwned>(nodes: &Snapshot, root: &ZPath) -> Result<T> {
    let data = nodes.get(root).map_or(&[][..], |node| node.value());
    T::deserialize(Subtree { nodes: Some(nodes), path: root, data, depth: 0 }).map_err(|error| {
        let path = error.path.unwrap_or_else(|| root.clone());
        Error::not_sent(ErrorKind::InvalidData, error.message).with_path(path)
    })
}

/// Why a value does not decode, and the deepest node that is known to be the cause.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct DecodeError {
    path: Option<ZPath>,
    message: String,
}

impl de::Error for DecodeError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { path: None, message: message.to_string() }
    }
}

/// The input of one value: a node with everything below it. A node's name is also decoded through
/// this type, as the key of a map.
#[derive(Clone, Copy)]
struct Subtree<'a> {
    /// `None` if this is only a node's name.
    nodes: Option<&'a Snapshot>,
    path: &'a ZPath,
    data: &'a [u8],
    depth: usize,
}

type Json<'a> = serde_json::Deserializer<serde_json::de::StrRead<'a>>;

impl<'a> Subtree<'a> {
    /// The name and the contents of each child.
    fn fields(self) -> impl Iterator<Item = (Self, Self)> {
        let children = self.nodes.into_iter().flat_map(move |nodes| nodes.children(self.path));
        children.map(move |child| {
            let (path, depth) = (child.path(), self.depth + 1);
            let name = Self { nodes: None, path, data: path.name().as_bytes(), depth };
            (name, Self { nodes: self.nodes, data: child.value(), ..name })
        })
    }

    fn is_parent(self) -> bool {
        self.fields().next().is_some()
    }

    fn text(self) -> Result<&'a str, DecodeError> {
        let text = str::from_utf8(self.data).map_err(|_| self.error("the data is not UTF-8"))?;
        // Editors on Windows put a byte order mark first.
        Ok(text.trim_start_matches('\u{feff}').trim())
    }

    /// The text, without its quotes if it is a JSON string.
    fn string(self) -> Result<String, DecodeError> {
        let text = self.text()?;
        Ok(serde_json::from_str(text).unwrap_or_else(|_| text.into()))
    }

    fn error(self, message: impl fmt::Display) -> DecodeError {
        DecodeError { path: Some(self.path.clone()), message: message.to_string() }
    }

    /// Gives an error this node's path, unless it already names a deeper node.
    fn locate<T>(self, result: Result<T, DecodeError>) -> Result<T, DecodeError> {
        result.map_err(|error| if error.path.is_some() { error } else { self.error(error.message) })
    }

    fn as_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        if self.depth >= MAX_DEPTH {
            return Err(
                self.error(format!("settings are nested more than {MAX_DEPTH} levels deep"))
            );
        }
        self.locate(MapDeserializer::new(self.fields()).deserialize_any(visitor))
    }

    fn as_json<T>(
        self,
        read: impl FnOnce(&mut Json<'a>) -> serde_json::Result<T>,
    ) -> Result<T, DecodeError> {
        let mut json = Json::from_str(self.text()?);
        read(&mut json).and_then(|value| json.end().map(|()| value)).map_err(|it| self.error(it))
    }

    fn is_json(self) -> bool {
        self.text().is_ok_and(|text| serde_json::from_str::<de::IgnoredAny>(text).is_ok())
    }
}

impl<'a> IntoDeserializer<'a, DecodeError> for Subtree<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Defines the methods for types that a node without children must hold as JSON.
macro_rules! from_json {
    ($($method:ident($($argument:ident: $type:ty),*)),*) => {$(
        fn $method<V: Visitor<'a>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, DecodeError> {
            match self.is_parent() {
                true => self.as_map(visitor),
                false => self.as_json(|json| json.$method($($argument,)* visitor)),
            }
        }
    )*};
}

/// Defines the methods for types that accept any text, with or without quotes.
macro_rules! from_text {
    ($($method:ident),*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
            match self.is_parent() {
                true => self.as_map(visitor),
                false => self.locate(visitor.visit_string(self.string()?)),
            }
        }
    )*};
}

impl<'a> Deserializer<'a> for Subtree<'a> {
    type Error = DecodeError;

    from_text!(deserialize_char, deserialize_str, deserialize_string, deserialize_identifier);
    from_json!(
        deserialize_bool(),
        deserialize_i8(),
        deserialize_i16(),
        deserialize_i32(),
        deserialize_i64(),
        deserialize_i128(),
        deserialize_u8(),
        deserialize_u16(),
        deserialize_u32(),
        deserialize_u64(),
        deserialize_u128(),
        deserialize_f32(),
        deserialize_f64(),
        deserialize_unit(),
        deserialize_unit_struct(name: &'static str),
        deserialize_seq(),
        deserialize_tuple(len: usize),
        deserialize_tuple_struct(name: &'static str, len: usize)
    );

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.nodes.is_some() && !self.is_parent() && self.is_json() {
            true => self.as_json(|json| json.deserialize_any(visitor)),
            false => self.deserialize_string(visitor),
        }
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        self.locate(visitor.visit_borrowed_bytes(self.data))
    }

    fn deserialize_byte_buf<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let is_none = !self.is_parent() && matches!(self.text(), Ok("" | "null"));
        self.locate(if is_none { visitor.visit_none() } else { visitor.visit_some(self) })
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.locate(visitor.visit_newtype_struct(self))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.is_parent() || self.text()?.is_empty() {
            true => self.as_map(visitor),
            false => self.as_json(|json| json.deserialize_map(visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        match self.fields().count() {
            0 if self.text()?.starts_with('{') => {
                self.as_json(|json| json.deserialize_enum(name, variants, visitor))
            }
            0 => self.locate(visitor.visit_enum(self.string()?.into_deserializer())),
            1 if self.depth < MAX_DEPTH => {
                let variant = MapAccessDeserializer::new(MapDeserializer::new(self.fields()));
                self.locate(visitor.visit_enum(variant))
            }
            _ => Err(self.error(format!("expected one child, named for a variant of {name}"))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_unit()
    }
}
