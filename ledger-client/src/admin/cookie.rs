//! The format of a cookie, which ties a bookie's id to its disks and to one cluster.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::AdminError;
use crate::metadata::text::{Message, Printer};
use crate::{BookieId, Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A bookie's identity. One copy is in ZooKeeper, and one is `current/VERSION` in each of its
/// directories. The bookie starts only if they agree with each other and with its configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "cookie_generate")]
pub struct Cookie {
    /// The bookie.
    pub bookie: BookieId,
    /// Its `journalDirectories`.
    pub journal_dirs: Vec<String>,
    /// Its `ledgerDirectories`.
    pub ledger_dirs: Vec<String>,
    /// Its `indexDirectories`, if it has any.
    pub index_dirs: Vec<String>,
    /// The cluster's instance id when the bookie first started.
    pub instance_id: Option<String>,
}

impl Cookie {
    /// Reads a cookie file, or the one in a bookie's directory or its `current`. This blocks.
    ///
    /// # Errors
    ///
    /// [`AdminError::BadCookie`], also for a file over 1 MiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            path.push(if path.join("current").is_dir() { "current/VERSION" } else { "VERSION" });
        }
        let mut data = Vec::new();
        let read =
            File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut data));
        let cookie = match read {
            Ok(len) if len as u64 > MAX_FILE_BYTES => Err("it is larger than 1 MiB".into()),
            Ok(_) => Self::parse(&data),
            Err(error) => Err(error.to_string()),
        };
        cookie.map_err(|reason| bad_cookie(path.display(), reason))
    }

    /// Reads a cookie of layout 3, 4 or 5.
    ///
    /// # Errors
    ///
    /// [`AdminError::BadCookie`].
    pub fn decode(data: &[u8]) -> Result<Self> {
        Self::decode_from("the data", data)
    }

    pub(super) fn decode_from(origin: &str, data: &[u8]) -> Result<Self> {
        Self::parse(data).map_err(|reason| bad_cookie(origin, reason))
    }

    /// The cookie in layout 5, as bookies write it.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] without a journal or a ledger directory, or if a directory's name
    /// holds the character that separates them.
    pub fn encode(&self) -> Result<String> {
        let counted = |dirs: &[String]| format!("{}\t{}", dirs.len(), dirs.join("\t"));
        let mut text = Printer::default();
        text.quoted("bookieHost", self.bookie.as_str());
        text.quoted("journalDir", self.journal_dirs.join(","));
        text.quoted("ledgerDirs", counted(&self.ledger_dirs));
        self.instance_id.iter().for_each(|id| text.quoted("instanceId", id));
        if !self.index_dirs.is_empty() {
            text.quoted("indexDirs", counted(&self.index_dirs));
        }
        let text = format!("5\n{}", text.finish());
        match Self::parse(text.as_bytes()) {
            Ok(parsed) if parsed == *self => Ok(text),
            _ => Err(Error::InvalidArgument(
                "a cookie needs a journal and a ledger directory, no empty instance id, no comma \
                 in a journal directory and no tab in the others"
                    .into(),
            )),
        }
    }

    fn parse(data: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(data).map_err(|_| "it is not UTF-8 text")?;
        let text = text.trim_start_matches('\u{feff}').trim_start();
        let (layout, body) = text.split_once(['\n', '\r']).unwrap_or((text, ""));
        let (bookie, journals, ledgers, indexes, instance_id) = match layout.trim() {
            "" => return Err("it is empty".into()),
            "3" => match Vec::from_iter(filled_lines(body))[..] {
                [bookie, journals, ledgers] => {
                    (bookie.into(), journals.into(), ledgers.into(), None, None)
                }
                _ => return Err("layout 3 must have a bookie, a journal and a ledger line".into()),
            },
            "4" | "5" => {
                let message = Message::parse(body.as_bytes())?;
                let field = |name: &str| match message.all::<String>(name)?.as_slice() {
                    [] => Ok(None),
                    [value] => Ok(Some(value.clone()).filter(|value| !value.is_empty())),
                    _ => Err(format!("the field {name} appears more than once")),
                };
                let required = |name| field(name)?.ok_or(format!("the field {name} is missing"));
                let (bookie, journals) = (required("bookieHost")?, required("journalDir")?);
                (
                    bookie,
                    journals,
                    required("ledgerDirs")?,
                    field("indexDirs")?,
                    field("instanceId")?,
                )
            }
            _ => return Err("its first line must be the layout version: 3, 4 or 5".into()),
        };
        Ok(Self {
            bookie: bookie.parse().map_err(|error: Error| error.to_string())?,
            journal_dirs: journals.split(',').map(String::from).collect(),
            ledger_dirs: counted_dirs(&ledgers)?,
            index_dirs: indexes.as_deref().map(counted_dirs).transpose()?.unwrap_or_default(),
            instance_id,
        })
    }
}

fn filled_lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty())
}

/// Splits a list that starts with its own length, all separated by tabs.
fn counted_dirs(list: &str) -> Result<Vec<String>, String> {
    let (count, dirs) = list.split_once('\t').unwrap_or_default();
    let dirs: Vec<_> = dirs.split('\t').map(String::from).collect();
    if count.parse() == Ok(dirs.len()) {
        return Ok(dirs);
    }
    Err(format!("{list:?} must be a count and so many directories, separated by tabs"))
}

fn bad_cookie(origin: impl ToString, reason: String) -> Error {
    AdminError::BadCookie { origin: origin.to_string(), reason }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "5\nbookieHost: \"b:1\"\njournalDir: \"/j1,/j2\"\n\
                        ledgerDirs: \"2\\t/l\\t/caf\\303\\251\"\ninstanceId: \"abc\"\n";

    fn sample() -> Cookie {
        Cookie {
            bookie: "b:1".parse().unwrap(),
            journal_dirs: vec!["/j1".into(), "/j2".into()],
            ledger_dirs: vec!["/l".into(), "/café".into()],
            index_dirs: Vec::new(),
            instance_id: Some("abc".into()),
        }
    }

    #[test]
    fn files_as_editors_save_them_equal_the_tidy_one() {
        let untidy = [
            TEXT.replace('\n', "\r\n"),
            TEXT.replace('\n', "\r"),
            TEXT.replace('\n', " \t\n\n  "),
            TEXT.replacen('5', "4", 1),
            format!("\u{feff}\n{}", TEXT.trim_end()),
            sample().encode().unwrap(),
        ];
        for text in untidy {
            assert_eq!(Cookie::decode(text.as_bytes()).unwrap(), sample(), "{text:?}");
        }
        let old = Cookie::decode("3\r\nb:1\r/j1,/j2 \r\n\n2\t/l\t/café\r\n".as_bytes()).unwrap();
        assert_eq!(old, Cookie { instance_id: None, ..sample() });
    }

    #[test]
    fn what_is_no_cookie_is_refused_with_the_cause() {
        for (data, cause) in [
            (b"".to_vec(), "empty"),
            (b"\xff\xfe5\0".to_vec(), "UTF-8"),
            (TEXT.replacen('5', "6", 1).into(), "layout version"),
            (TEXT.replace("bookieHost", "host").into(), "bookieHost is missing"),
            (TEXT.replace("\"2", "\"3").into(), "a count"),
            (TEXT[..TEXT.len() - 3].into(), "instanceId is malformed"),
            (format!("{TEXT}instanceId: \"x\"").into(), "more than once"),
        ] {
            let message = Cookie::decode(&data).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_cookie_that_would_read_back_differently_is_not_written() {
        assert!(Cookie { journal_dirs: vec!["/a,b".into()], ..sample() }.encode().is_err());
        assert!(Cookie { ledger_dirs: Vec::new(), ..sample() }.encode().is_err());
    }
}
