//! Turns any key into the name of one node, and back.

use std::fmt::Write;

use crate::ZPath;

/// The node name for `key`. Different keys get different names.
///
/// A key that is a valid name and has no `%` stays as it is, so Java can use the same path. Each other
/// byte becomes `%` and two hexadecimal digits. The empty key is `%`.
///
/// ```
/// # use curator_recipes::locks::{escape_key, unescape_key};
/// assert_eq!(escape_key("invoice-17"), "invoice-17");
/// assert_eq!(escape_key("acme/eu"), "acme%2Feu");
/// assert_eq!(unescape_key("acme%2Feu").unwrap(), b"acme/eu");
/// ```
pub fn escape_key(key: impl AsRef<[u8]>) -> String {
    let (key, root) = (key.as_ref(), ZPath::root());
    match str::from_utf8(key) {
        Ok("") => return "%".to_owned(),
        Ok(plain) if !plain.contains('%') && root.child(plain).is_ok() => return plain.to_owned(),
        _ => {}
    }
    // "." and ".." are the only names that are invalid though each of their letters is allowed.
    let is_dots = matches!(key, b"." | b"..");
    let mut name = String::new();
    let escape = |name: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(name, "%{byte:02X}"));
    };
    for chunk in key.utf8_chunks() {
        for letter in chunk.valid().chars() {
            let text = letter.to_string();
            match letter {
                '.' if !is_dots => name.push(letter),
                _ if letter != '%' && root.child(&text).is_ok() => name.push(letter),
                _ => escape(&mut name, text.as_bytes()),
            }
        }
        escape(&mut name, chunk.invalid());
    }
    name
}

/// The key that [`escape_key`] turns into `name`, if there is one.
pub fn unescape_key(name: impl AsRef<str>) -> Option<Vec<u8>> {
    let name = name.as_ref();
    let mut parts = name.split('%');
    let mut key = parts.next()?.as_bytes().to_vec();
    for part in parts.filter(|_| name != "%") {
        let (digits, rest) = part.split_at_checked(2)?;
        key.push(u8::from_str_radix(digits, 16).ok()?);
        key.extend(rest.as_bytes());
    }
    (escape_key(&key) == name).then_some(key)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_zookeeper_refuses_is_escaped() {
        for (key, name) in [
            ("müller.v2", "müller.v2"),
            ("𠮷田", "%F0%A0%AE%B7田"),
            ("ab//c==", "ab%2F%2Fc=="),
            ("100%", "100%25"),
            ("..", "%2E%2E"),
            ("a.\n", "a.%0A"),
            ("", "%"),
        ] {
            assert_eq!(escape_key(key), name);
        }
        assert_eq!(
            ["%2f", "%41", "%2", "a/b", ""].map(unescape_key),
            [None, None, None, None, None]
        );
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(256))]

        #[test]
        fn every_key_has_a_valid_name_and_comes_back(key in prop_oneof![
            prop::collection::vec(any::<u8>(), 0..12),
            any::<Vec<char>>().prop_map(|it| String::from_iter(it).into_bytes()),
        ]) {
            let name = escape_key(&key);
            prop_assert!(ZPath::root().child(&name).is_ok());
            prop_assert_eq!(unescape_key(name), Some(key));
        }
    }
}
