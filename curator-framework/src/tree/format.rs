//! The text of an export. Files that users keep depend on it, so a change needs a new version.

use std::fmt::{Display, Write};
use std::io::{BufRead, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::acl::{format_acl, hides_hash, parse_acl};
use super::walk_order;
use crate::{Acl, Bytes, Error, ErrorKind, Result, ZPath};

const VERSION: u32 = 1;

/// Room for a node of 10 MiB in which every byte needs an escape.
const MAX_LINE_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    curator_tree: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeLine {
    path: String,
    acl: Vec<String>,
    data: Data,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Data {
    Text(String),
    Binary { base64: String },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Trailer {
    nodes: u64,
}

/// One node. Entries come in the order of a walk, and the parent of each has come before it.
pub(super) struct Entry {
    /// The path below the top of the tree, which itself is `/`.
    pub(super) path: ZPath,
    pub(super) data: Bytes,
    pub(super) acl: Vec<Acl>,
}

/// The first line of an export.
pub(super) fn header() -> String {
    line(&Header { curator_tree: VERSION })
}

/// The last line of an export.
pub(super) fn trailer(nodes: u64) -> String {
    line(&Trailer { nodes })
}

/// The line of one node.
pub(super) fn encode(Entry { path, data, acl }: &Entry) -> String {
    let data = match str::from_utf8(data) {
        Ok(text) if !text.contains('\0') => Data::Text(text.into()),
        _ => Data::Binary { base64: BASE64_STANDARD.encode(data) },
    };
    line(&NodeLine { path: path.to_string(), acl: acl.iter().map(format_acl).collect(), data })
}

fn line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("strings and numbers are JSON");
    let mut ascii = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' {
            ascii.push(c);
        } else {
            c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(ascii, "\\u{unit:04x}"));
        }
    }
    ascii
}

/// Reads an export's entries. The iterator ends without an error only if the whole file is valid.
///
/// No error message quotes a node's data or ACL, since they may be secrets.
pub(super) struct Reader<R> {
    file: R,
    line: u64,
    nodes: u64,
    /// The latest entry's path.
    last: Option<ZPath>,
    has_ended: bool,
}

impl<R: BufRead> Reader<R> {
    pub(super) fn new(file: R) -> Self {
        Self { file, line: 0, nodes: 0, last: None, has_ended: false }
    }

    fn entry(&mut self) -> Result<Option<Entry>> {
        if self.line == 0 {
            self.header()?;
        }
        let cut = "the export is cut short, as its last line with the number of nodes is missing";
        let text = self.text()?.ok_or_else(|| invalid(cut))?;
        let error = match serde_json::from_str(&text) {
            Ok(node) => return self.decode(node).map(Some),
            Err(error) => error,
        };
        let nodes = match serde_json::from_str(&text) {
            Ok(Trailer { nodes }) => nodes,
            Err(other) => {
                let flaw = self.flaw(format_args!(
                    "column {} breaks the form of a node: one JSON object with `path`, `acl` and `data`",
                    error.column()
                ));
                let is_cut = (error.is_eof() || other.is_eof()) && self.text()?.is_none();
                return Err(if is_cut { invalid(cut) } else { flaw });
            }
        };
        if nodes != self.nodes || nodes == 0 {
            let found = self.nodes;
            return Err(self.flaw(format_args!(
                "it counts {nodes} nodes, but the export has {found}; if lines were added or removed on purpose, correct the count"
            )));
        }
        match self.text()? {
            Some(_) => Err(self.flaw("there is more after the export's last line")),
            None => Ok(None),
        }
    }

    fn header(&mut self) -> Result<()> {
        let text = self.text()?.ok_or_else(|| invalid("the export is empty"))?;
        match serde_json::from_str(&text) {
            Ok(Header { curator_tree: VERSION }) => Ok(()),
            Ok(Header { curator_tree: version }) => {
                Err(self
                    .flaw(format_args!("format {version} needs a newer release of this program")))
            }
            Err(_) => Err(self
                .flaw(format_args!("this is no export, which starts with the line {}", header()))),
        }
    }

    fn decode(&mut self, node: NodeLine) -> Result<Entry> {
        let path = ZPath::new(&node.path).map_err(|error| self.flaw(error))?;
        let follows = match (&self.last, path.parent()) {
            (Some(last), Some(parent)) => {
                last.is_within(&parent) && walk_order(last, &path).is_lt()
            }
            (last, parent) => last.is_none() && parent.is_none(),
        };
        if !follows {
            return Err(self.flaw(format_args!(
                "{path} is out of place; each node comes once, after its parent, and siblings go by name"
            )));
        }
        let acl: Option<Vec<_>> = node.acl.iter().map(parse_acl).collect();
        let acl = acl
            .filter(|acl| !acl.is_empty())
            .ok_or_else(|| self.flaw("the ACL needs entries of the form SCHEME:ID:PERMISSIONS"))?;
        if hides_hash(&acl) || acl.iter().any(|entry| entry.identity.scheme == "auth") {
            return Err(self.flaw("the ACL must name each identity in full, with its hash"));
        }
        let data = match node.data {
            Data::Text(text) => text.into_bytes(),
            Data::Binary { base64 } => {
                BASE64_STANDARD.decode(base64).map_err(|_| self.flaw("the data is not Base64"))?
            }
        };
        self.nodes += 1;
        self.last = Some(path.clone());
        Ok(Entry { path, data: data.into(), acl })
    }

    /// The next line that is not blank, without what editors put around it.
    fn text(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            let read =
                (&mut self.file).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes);
            if read.map_err(unreadable)? == 0 {
                return Ok(None);
            }
            self.line += 1;
            if bytes.len() > MAX_LINE_BYTES {
                return Err(self.flaw("it is over the limit of 64 MiB"));
            }
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| self.flaw("it is not UTF-8; save the file as UTF-8"))?;
            let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if text.contains('\r') {
                return Err(
                    self.flaw("it has a lone carriage return; save the file with LF or CRLF")
                );
            }
            if !text.is_empty() {
                return Ok(Some(text.into()));
            }
        }
    }

    fn flaw(&self, flaw: impl Display) -> Error {
        invalid(format!("line {} of the export: {flaw}", self.line))
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        let next = if self.has_ended { None } else { self.entry().transpose() };
        self.has_ended = !matches!(next, Some(Ok(_)));
        next
    }
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::not_sent(ErrorKind::InvalidData, detail)
}

pub(super) fn unreadable(error: std::io::Error) -> Error {
    invalid("the export's file cannot be used").with_source(error)
}
