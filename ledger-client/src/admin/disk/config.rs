//! What a bookie's configuration file says about its identity and its disks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{DiskError, Result};
use crate::admin::Cookie;
use crate::{BookieAddress, BookieId, MetadataUri};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A bookie as its `bk_server.conf`, or Pulsar's `bookkeeper.conf`, describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BookieConfig {
    /// The cookie that the bookie expects, without the instance id.
    pub(super) cookie: Cookie,
    cluster: Option<MetadataUri>,
    /// Where the bookie takes connections on its own host.
    pub(super) address: BookieAddress,
    /// Its `gcEntryLogMetadataCachePath`.
    pub(super) cache: Option<PathBuf>,
}

impl BookieConfig {
    /// Reads the file. This blocks.
    ///
    /// `bookie` is needed if the file has neither `bookieId` nor `advertisedAddress`, because the
    /// bookie then derives its id from its network address. Relative directories are resolved from
    /// the current directory.
    ///
    /// # Errors
    ///
    /// [`DiskError::BadConfig`], also if the file leaves the directories to their defaults, includes
    /// another file, or has a `${variable}` in a setting that matters here.
    pub fn read(path: impl AsRef<Path>, bookie: Option<BookieId>) -> Result<Self> {
        let (path, mut data) = (path.as_ref(), Vec::new());
        let read =
            File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut data));
        let config = match read.map_err(DiskError::at(path))? as u64 {
            0..=MAX_FILE_BYTES => Self::parse(&data, bookie),
            _ => Err("it is larger than 1 MiB".into()),
        };
        config.map_err(|reason| DiskError::BadConfig { path: path.into(), reason })
    }

    /// The bookie's id.
    pub fn bookie(&self) -> &BookieId {
        &self.cookie.bookie
    }

    /// Its journal, ledger and index directories.
    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.cookie.directories()
    }

    /// Its cluster, from `metadataServiceUri` or else `zkServers`.
    pub fn cluster(&self) -> Option<&MetadataUri> {
        self.cluster.as_ref()
    }

    pub(super) fn parse(data: &[u8], given: Option<BookieId>) -> Result<Self, String> {
        let settings = Settings::parse(data)?;
        let mut journal_dirs = settings.list("journalDirectories")?;
        if journal_dirs.is_empty() {
            journal_dirs = settings.list("journalDirectory")?;
        }
        let ledger_dirs = settings.list("ledgerDirectories")?;
        if journal_dirs.is_empty() || ledger_dirs.is_empty() {
            return Err("it must set journalDirectories and ledgerDirectories".into());
        }
        let port = settings.one("bookiePort")?.map_or(Ok(3181), str::parse::<u16>);
        let port = port.map_err(|_| "bookiePort is not a port")?;
        let advertised = settings.one("advertisedAddress")?;
        let id = settings.one("bookieId")?.map(String::from);
        let id = id.or(advertised.map(|host| format!("{host}:{port}")));
        let id = id.map(|id| id.parse::<BookieId>()).transpose().map_err(|bad| bad.to_string())?;
        let bookie = match (id, given) {
            (Some(id), Some(given)) if id != given => {
                return Err(format!("it is that of bookie {id}, not of {given}"));
            }
            (id, given) => id.or(given).ok_or(
                "it has neither bookieId nor advertisedAddress, so the bookie's id must be given",
            )?,
        };
        // Without a listening interface the bookie binds all addresses.
        let bound = settings.one("listeningInterface")?.and(advertised).unwrap_or("127.0.0.1");
        let root = settings.one("zkLedgersRootPath")?.unwrap_or("/ledgers");
        let cluster = match settings.one("metadataServiceUri")? {
            Some(uri) => Some(uri.to_owned()),
            None => settings.one("zkServers")?.map(|hosts| format!("zk://{hosts}{root}")),
        };
        let cluster = cluster.map(|uri| uri.parse::<MetadataUri>()).transpose();
        let index_dirs = settings.list("indexDirectories")?;
        Ok(Self {
            cookie: Cookie { bookie, journal_dirs, ledger_dirs, index_dirs, instance_id: None },
            cluster: cluster.map_err(|error| error.to_string())?,
            address: BookieAddress { host: bound.trim_matches(['[', ']']).into(), port },
            cache: settings.one("gcEntryLogMetadataCachePath")?.map(PathBuf::from),
        })
    }
}

/// A properties file as bookies read it. Unlike with `java.util.Properties`, a repeated key keeps
/// all its values.
struct Settings(BTreeMap<String, Vec<String>>);

impl Settings {
    fn parse(data: &[u8]) -> Result<Self, String> {
        if data.contains(&0) {
            return Err("it is not text, or is saved as UTF-16".into());
        }
        // Bookies read the file as Latin-1.
        let data = data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data);
        let text: String = data.iter().copied().map(char::from).collect();
        let lines = text.split(['\n', '\r']).map(str::trim_ascii);
        let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with(['#', '!']));
        let is_continued = |line: &str| line.bytes().rev().take_while(|b| *b == b'\\').count() % 2;
        let mut settings = BTreeMap::<_, Vec<_>>::new();
        while let Some(mut last) = lines.next() {
            let mut line = String::from(last);
            while is_continued(last) == 1 {
                line.pop();
                last = lines.next().unwrap_or_default();
                line += last;
            }
            let (key, value) =
                line.split_at(line.find(['=', ':', ' ', '\t']).unwrap_or(line.len()));
            let value = value.trim_ascii();
            let value = value.strip_prefix(['=', ':']).unwrap_or(value).trim_ascii();
            if ["include", "includeoptional"].contains(&key.to_ascii_lowercase().as_str()) {
                return Err("it includes another file; give a copy with all the settings".into());
            }
            settings.entry(key.to_owned()).or_default().push(unescape(value));
        }
        Ok(Self(settings))
    }

    fn all(&self, key: &str) -> Result<&[String], String> {
        let values = self.0.get(key).map_or(&[][..], Vec::as_slice);
        if values.iter().any(|value| value.contains("${")) {
            return Err(format!("{key} has a variable; give a copy with the value filled in"));
        }
        Ok(values)
    }

    fn one(&self, key: &str) -> Result<Option<&str>, String> {
        Ok(self.all(key)?.first().map(String::as_str).filter(|value| !value.is_empty()))
    }

    fn list(&self, key: &str) -> Result<Vec<String>, String> {
        let items = self.all(key)?.iter().flat_map(|value| value.split(',')).map(str::trim_ascii);
        Ok(items.filter(|item| !item.is_empty()).map(String::from).collect())
    }
}

fn unescape(value: &str) -> String {
    let (mut plain, mut rest) = (String::new(), value);
    while let Some((before, escaped)) = rest.split_once('\\') {
        let code = escaped.strip_prefix('u').and_then(|digits| digits.get(..4));
        let code = code.and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
        let (character, len) = match (code, escaped.chars().next()) {
            (Some(character), _) => (character, 5),
            (_, Some('t')) => ('\t', 1),
            (_, Some(sign)) if sign.is_ascii_punctuation() || sign == ' ' => (sign, 1),
            _ => ('\\', 0),
        };
        plain += before;
        plain.push(character);
        rest = &escaped[len..];
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "journalDirectories=/j\nledgerDirectories=/a,/caf\\u00e9\n\
                        advertisedAddress=h\nmetadataServiceUri=zk://z:1;y:2/ledgers\n";

    #[test]
    fn files_as_people_write_them_equal_the_tidy_one() {
        let tidy = BookieConfig::parse(TEXT.as_bytes(), None).unwrap();
        assert_eq!(tidy.bookie().as_str(), "h:3181");
        assert!(tidy.directories().eq(["/j", "/a", "/café"].map(Path::new)));
        for text in [
            format!("\u{feff}{}", TEXT.replace('\n', " \r\n\r\n")),
            format!("# ledgerDirectories=/old\nindexDirectories=\nbookieId=\n{}", TEXT.trim()),
            TEXT.replace('\n', "\r"),
            TEXT.replace('=', " : "),
            TEXT.replace(':', "\\:"),
            TEXT.replace(',', ", \\\n    "),
            TEXT.replace(',', "\nledgerDirectories="),
            TEXT.replace("journalDirectories", "journalDirectory"),
            TEXT.replace("metadataServiceUri=zk://z:1;y:2/ledgers", "zkServers=z:1,y:2"),
        ] {
            assert_eq!(BookieConfig::parse(text.as_bytes(), None).unwrap(), tidy, "{text:?}");
        }
    }

    #[test]
    fn what_would_need_a_guess_is_refused() {
        for (text, given, cause) in [
            (String::new(), None, "must set journalDirectories"),
            (TEXT.replace('\n', "\0\n"), None, "UTF-16"),
            (TEXT.replace("/j", "${env:DISK}/j"), None, "journalDirectories has a variable"),
            (format!("include = base.conf\n{TEXT}"), None, "includes another file"),
            (format!("{TEXT}bookiePort=x"), None, "bookiePort"),
            (TEXT.replace("advertisedAddress=h", ""), None, "id must be given"),
            (TEXT.into(), Some("other:1"), "not of other:1"),
        ] {
            let given = given.map(|id| id.parse().unwrap());
            let reason = BookieConfig::parse(text.as_bytes(), given).unwrap_err();
            assert!(reason.contains(cause), "{reason}");
        }
    }
}
