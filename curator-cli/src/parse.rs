//! Arguments as people type them.

use std::time::Duration;

use curator_recipes::{Error, ZPath};
use ledger_client::Quorum;

/// A duration such as `500ms`, `1.5s` or `1m 30s`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let hint = "write a number and a unit, such as 500ms, 1.5s, 2m, 1h or 7d";
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("M could be minutes or months; {hint}"));
    }
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|error| match error {
        humantime::DurationError::NumberOverflow => "that is too long".into(),
        _ => hint.into(),
    })
}

/// A znode path. Doubled and trailing slashes do not count; white space is part of a name.
pub(crate) fn path(text: &str) -> Result<ZPath, Error> {
    if !text.starts_with('/') {
        return ZPath::new(text);
    }
    let mut names = text.split('/').filter(|name| !name.is_empty());
    names.try_fold(ZPath::root(), |parent, name| parent.child(name))
}

/// Three sizes, such as `3,2,2`.
pub(crate) fn quorum(text: &str) -> Result<Quorum, String> {
    let sizes =
        text.split([',', '/']).map(|size| size.trim().parse()).collect::<Result<Vec<_>, _>>();
    match sizes.as_deref() {
        Ok(&[ensemble, write, ack]) => {
            Quorum::new(ensemble, write, ack).map_err(|error| error.to_string())
        }
        _ => Err("write the ensemble size, write quorum and ack quorum, such as 3,2,2".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_clear_unit() {
        for (text, millis) in [
            ("10s", 10_000),
            ("500ms", 500),
            ("1m", 60_000),
            ("1.5s", 1500),
            ("0.25s", 250),
            ("1m30s", 90_000),
            (" 2 Seconds\r", 2000),
            ("0", 0),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "-1s", "1M", "1,5s", "soon", "99999999999999999999s"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn spare_slashes_do_not_count() {
        for (text, tidy) in [("/", "/"), ("//", "/"), ("//a///b/", "/a/b"), ("/a /", "/a ")] {
            assert_eq!(path(text).unwrap(), tidy);
        }
        for text in ["", "a/b", "/a/../b", "/a\r"] {
            assert!(path(text).is_err(), "{text}");
        }
    }
}
