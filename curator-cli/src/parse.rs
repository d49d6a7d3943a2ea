//! Parses durations, sizes, paths and other arguments in the forms that people type.

use std::time::Duration;

use curator_recipes::{Error, ZPath};
use ledger_client::Quorum;
use parking_lot::Mutex;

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

/// A number of bytes: decimal, hexadecimal as `jute.maxbuffer` often is, or such as `8M` or `8MiB`.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase();
    let size = match text.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => {
            let digits = text.trim_end_matches(char::is_alphabetic);
            let unit = match &text[digits.len()..] {
                "" | "b" => Some(1),
                "k" | "kb" | "kib" => Some(1 << 10),
                "m" | "mb" | "mib" => Some(1 << 20),
                "g" | "gb" | "gib" => Some(1 << 30),
                _ => None,
            };
            unit.and_then(|unit| digits.trim().parse::<usize>().ok()?.checked_mul(unit))
        }
    };
    size.ok_or_else(|| "write a number of bytes, such as 5253120, 0x400000 or 8M".into())
}

/// The shell's current path. Outside the shell there is none, and paths must be absolute.
static CURRENT_PATH: Mutex<Option<ZPath>> = Mutex::new(None);

/// Makes [`path`] take paths that are relative to `current`.
pub(crate) fn enter(current: ZPath) {
    *CURRENT_PATH.lock() = Some(current);
}

/// The default path for a command: the shell's current path, or else the root.
pub(crate) fn here() -> ZPath {
    CURRENT_PATH.lock().clone().unwrap_or_else(ZPath::root)
}

/// A znode path. Doubled and trailing slashes are ignored. White space is part of a name.
pub(crate) fn path(text: &str) -> Result<ZPath, Error> {
    let current = CURRENT_PATH.lock().clone();
    let start = match &current {
        _ if text.starts_with('/') => ZPath::root(),
        Some(current) if !text.is_empty() => current.clone(),
        _ => return ZPath::new(text),
    };
    text.split('/').try_fold(start, |parent, name| match name {
        "" => Ok(parent),
        "." if current.is_some() => Ok(parent),
        ".." if current.is_some() => Ok(parent.parent().unwrap_or(parent)),
        _ => parent.child(name),
    })
}

/// A session's id or a membership's version, which servers print in hexadecimal.
pub(crate) fn hexadecimal(text: &str) -> Result<i64, String> {
    let text = text.trim().to_lowercase();
    let number = u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16);
    number.map(u64::cast_signed).map_err(|_| "write it in hexadecimal, as it is printed".into())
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
    fn sizes_are_taken_as_configuration_files_spell_them() {
        for text in ["4194304", "0x400000", "0X400000\r", "4M", " 4 MiB", "4096kb"] {
            assert_eq!(size(text), Ok(4 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1.5M", "4x", "0x", "99999999999999G"] {
            assert!(size(text).is_err(), "{text}");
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
