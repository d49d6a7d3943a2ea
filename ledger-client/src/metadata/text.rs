//! The text format of protocol buffers, as far as BookKeeper writes it.

use std::fmt::{Display, Write};
use std::str::FromStr;

/// BookKeeper nests one level deep. The limit keeps bad input from exhausting the stack.
const MAX_DEPTH: usize = 8;

/// The fields of a parsed message, in order.
#[derive(Default)]
pub(crate) struct Message(Vec<(String, Value)>);

enum Value {
    Scalar(Vec<u8>),
    Message(Message),
}

impl Message {
    pub(crate) fn parse(mut text: &[u8]) -> Result<Self, String> {
        parse_fields(&mut text, 0)
    }

    /// Every value of a repeated string, bytes, number or enum field.
    pub(crate) fn scalars(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter_map(move |(field, value)| match value {
            Value::Scalar(bytes) if field == name => Some(bytes.as_slice()),
            _ => None,
        })
    }

    /// Every value of a repeated message field.
    pub(crate) fn messages(&self, name: &str) -> impl Iterator<Item = &Message> {
        self.0.iter().filter_map(move |(field, value)| match value {
            Value::Message(message) if field == name => Some(message),
            _ => None,
        })
    }

    /// Every value of a repeated field, parsed.
    pub(crate) fn all<T: FromStr>(&self, name: &str) -> Result<Vec<T>, String> {
        let parse = |bytes| str::from_utf8(bytes).ok()?.parse().ok();
        let parsed: Option<_> = self.scalars(name).map(parse).collect();
        parsed.ok_or_else(|| format!("the field {name} has an invalid value"))
    }

    pub(crate) fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        Ok(self.all(name)?.pop())
    }

    pub(crate) fn required<T: FromStr>(&self, name: &str) -> Result<T, String> {
        self.optional(name)?.ok_or_else(|| format!("the field {name} is missing"))
    }
}

fn parse_fields(text: &mut &[u8], depth: usize) -> Result<Message, String> {
    let mut message = Message::default();
    loop {
        *text = text.trim_ascii_start();
        if (depth == 0 && text.is_empty()) || (depth > 0 && eat(text, b'}')) {
            return Ok(message);
        }
        let name = String::from_utf8_lossy(word(text)?).into_owned();
        eat(text, b':');
        let value = if eat(text, b'{') {
            if depth == MAX_DEPTH {
                return Err("messages are nested too deeply".into());
            }
            Value::Message(parse_fields(text, depth + 1)?)
        } else if eat(text, b'"') {
            Value::Scalar(quoted(text).ok_or_else(|| format!("the field {name} is malformed"))?)
        } else {
            Value::Scalar(word(text)?.to_vec())
        };
        message.0.push((name, value));
    }
}

fn eat(text: &mut &[u8], byte: u8) -> bool {
    *text = text.trim_ascii_start();
    text.strip_prefix(&[byte]).map(|rest| *text = rest).is_some()
}

fn word<'a>(text: &mut &'a [u8]) -> Result<&'a [u8], String> {
    let len = text.iter().take_while(|b| b.is_ascii_alphanumeric() || b"_-".contains(b)).count();
    let word = text.split_off(..len).filter(|word| !word.is_empty());
    word.ok_or_else(|| "expected a field name or a value".into())
}

/// The rest of a string whose opening quote has been read.
fn quoted(text: &mut &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        bytes.push(match *text.split_off_first()? {
            b'"' => return Some(bytes),
            b'\\' if text.first()?.is_ascii_digit() => digits(text, 8, 3)?,
            b'\\' => match *text.split_off_first()? {
                b'x' => digits(text, 16, 2)?,
                b'a' => 0x07,
                b'b' => 0x08,
                b't' => b'\t',
                b'n' => b'\n',
                b'v' => 0x0b,
                b'f' => 0x0c,
                b'r' => b'\r',
                literal @ (b'\\' | b'"' | b'\'' | b'?') => literal,
                _ => return None,
            },
            plain => plain,
        });
    }
}

fn digits(text: &mut &[u8], radix: u32, most: usize) -> Option<u8> {
    let len = text.iter().take(most).take_while(|b| char::from(**b).is_digit(radix)).count();
    u8::from_str_radix(str::from_utf8(text.split_off(..len)?).ok()?, radix).ok()
}

/// Writes a message, a field a line.
#[derive(Default)]
pub(crate) struct Printer {
    text: String,
    depth: usize,
}

impl Printer {
    /// A number or the name of an enum value.
    pub(crate) fn plain(&mut self, name: &str, value: impl Display) {
        self.line(format_args!("{name}: {value}"));
    }

    /// A string or bytes.
    pub(crate) fn quoted(&mut self, name: &str, value: impl AsRef<[u8]>) {
        let mut escaped = String::new();
        for &byte in value.as_ref() {
            match byte {
                b'"' | b'\\' => escaped.extend(['\\', char::from(byte)]),
                b' '..=b'~' => escaped.push(char::from(byte)),
                _ => escaped.push_str(&format!("\\{byte:03o}")),
            }
        }
        self.line(format_args!("{name}: \"{escaped}\""));
    }

    pub(crate) fn message(&mut self, name: &str, fields: impl FnOnce(&mut Self)) {
        self.line(format_args!("{name} {{"));
        self.depth += 1;
        fields(self);
        self.depth -= 1;
        self.line("}");
    }

    pub(crate) fn finish(self) -> String {
        self.text
    }

    fn line(&mut self, line: impl Display) {
        writeln!(self.text, "{:indent$}{line}", "", indent = self.depth * 2)
            .expect("writing to a string cannot fail");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_survives_quoting() {
        let bytes: Vec<u8> = (0..=255).chain(*b"\x001").collect();
        let mut printer = Printer::default();
        printer.message("outer", |printer| printer.quoted("value", &bytes));
        let parsed = Message::parse(printer.finish().as_bytes()).unwrap();
        assert_eq!(parsed.messages("outer").next().unwrap().scalars("value").next(), Some(&*bytes));
    }

    #[test]
    fn javas_escapes_are_understood() {
        let parsed = Message::parse(br#"v: "\a\b\t\n\v\f\r\'\x41\0\303\251""#).unwrap();
        assert_eq!(parsed.required::<String>("v").unwrap(), "\x07\x08\t\n\x0b\x0c\r'A\0é");
    }

    #[test]
    fn malformed_text_is_refused() {
        for bad in ["a {", "}", "a:", "a: \"b", r#"a: "\9""#, r#"a: "\777""#, &"a{".repeat(9999)] {
            assert!(Message::parse(bad.as_bytes()).is_err(), "{bad}");
        }
    }
}
