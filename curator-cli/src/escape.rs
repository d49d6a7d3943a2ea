//! Escapes data from the servers, so that it cannot control the user's terminal.

use std::fmt::Write;

/// Whether `c` controls a terminal, or changes the direction of the text around it.
fn is_active(c: char) -> bool {
    let is_bidi = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || is_bidi || matches!(c, '\u{2028}' | '\u{2029}')
}

/// Escapes control characters and invalid UTF-8, except tabs. The result is one line.
pub(crate) fn line(bytes: &[u8]) -> String {
    escape(bytes, &['\t'])
}

/// As [`line()`], but keeps line breaks.
pub(crate) fn text(bytes: &[u8]) -> String {
    escape(bytes, &['\t', '\n'])
}

fn escape(bytes: &[u8], kept: &[char]) -> String {
    let mut escaped = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_active(c) && !kept.contains(&c) {
                escaped.extend(c.escape_default());
            } else {
                escaped.push(c);
            }
        }
        _ = write!(escaped, "{}", chunk.invalid().escape_ascii());
    }
    escaped
}

/// Prints `value` on one line. It also escapes the control characters that JSON allows in strings.
pub(crate) fn json(value: &serde_json::Value) -> String {
    let mut escaped = String::new();
    for c in value.to_string().chars() {
        if is_active(c) {
            _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    const NASTY: &str = "é\t\x1b[2J\r\n\x7f\u{9b}\u{202e}\u{2066}";

    #[test]
    fn active_characters_and_stray_bytes_are_spelt_out() {
        let bytes = [NASTY.as_bytes(), b"\x9b\xff"].concat();
        let expected = "é\t\\u{1b}[2J\\r\\n\\u{7f}\\u{9b}\\u{202e}\\u{2066}\\x9b\\xff";
        assert_eq!(line(&bytes), expected);
        assert_eq!(text(&bytes), expected.replace("\\n", "\n"));
    }

    #[test]
    fn escaped_json_means_the_same() {
        let escaped = json(&NASTY.into());
        assert!(!escaped.contains(is_active), "{escaped}");
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), NASTY);
    }
}
