//! The admin REST API, which a bookie serves if it has `httpServerEnabled=true`.
//!
//! ```no_run
//! # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
//! let bookie = bk.admin().rest(&"bookie-3:3181".parse()?).await?;
//! bookie.set_read_only(true).await?;
//! assert!(bookie.state().await?.is_read_only);
//! # Ok(()) }
//! ```

mod address;
mod http;

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::disk::{FileKind, LogMark};
use super::{Admin, AdminError};
pub use crate::error::rest::RestError;
use crate::model::settings::Settings;
use crate::{BookieAddress, BookieId, Error, Result};

const CONFIG: &str = "/api/v1/config/server_config";
const GC: &str = "/api/v1/bookie/gc";
const SUSPEND: &str = "/api/v1/bookie/gc/suspend_compaction";

/// The admin REST API of one bookie, over plain HTTP. Each call makes a connection of its own.
///
/// Get one from [`Admin::rest`], or parse an address such as `http://bookie-3:8080`. Every call can
/// be cancelled and repeated. Failures are [`AdminError::Rest`].
#[derive(Clone, Debug)]
pub struct RestClient {
    address: BookieAddress,
    timeout: Duration,
}

/// What a bookie says of its own state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct State {
    /// Whether it has started.
    #[serde(rename = "running")]
    pub is_running: bool,
    /// Whether it refuses new entries.
    #[serde(rename = "readOnly")]
    pub is_read_only: bool,
    /// Whether it is stopping.
    #[serde(rename = "shuttingDown")]
    pub is_shutting_down: bool,
    /// Whether it takes the writes of a recovery, as it may while it is read-only.
    #[serde(rename = "availableForHighPriorityWrites")]
    pub takes_priority_writes: bool,
}

/// A way to free space, by copying the live entries out of an entry log and deleting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    /// Takes the logs that are nearly empty: by default, those under 20% live.
    Minor,
    /// Takes most logs: by default, those under 80% live.
    Major,
}

impl Compaction {
    fn name(self) -> &'static str {
        match self {
            Self::Minor => "Minor",
            Self::Major => "Major",
        }
    }
}

/// The state of one of a bookie's garbage collectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Collector {
    /// Whether a run that was asked for, or that a full disk has set off, is under way.
    #[serde(rename = "forceCompacting")]
    pub is_forced: bool,
    /// Whether a major compaction is under way.
    #[serde(rename = "majorCompacting")]
    pub is_in_major: bool,
    /// Whether a minor compaction is under way.
    #[serde(rename = "minorCompacting")]
    pub is_in_minor: bool,
    /// The major compactions since the bookie started.
    #[serde(rename = "majorCompactionCounter")]
    pub major_compactions: u64,
    /// The minor compactions since the bookie started.
    #[serde(rename = "minorCompactionCounter")]
    pub minor_compactions: u64,
}

impl Admin {
    /// The REST API of a running bookie, at the address in its registration. A call may take the
    /// client's `operation_timeout`.
    ///
    /// # Errors
    ///
    /// [`AdminError::NotRunning`], [`RestError::NotAnnounced`] or
    /// [`RestError::OnlyLocal`].
    pub async fn rest(&self, bookie: &BookieId) -> Result<RestClient> {
        let address = address::announced_by(&self.bookie(bookie).await?)?;
        Ok(RestClient::new(address).request_timeout(self.cluster.settings.operation_timeout))
    }
}

impl RestClient {
    /// A client of the HTTP server at `address`.
    pub fn new(address: BookieAddress) -> Self {
        Self { address, timeout: Settings::default().operation_timeout }
    }

    /// How long a call may take, connecting included. The default is 30 s.
    #[must_use]
    pub fn request_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The bookie's state.
    pub async fn state(&self) -> Result<State> {
        self.get("/api/v1/bookie/state").await
    }

    /// Whether the bookie has started and is not stopping. A read-only one is ready too.
    pub async fn is_ready(&self) -> Result<bool> {
        match self.call(Method::GET, "/api/v1/bookie/is_ready", None).await {
            Err(Error::Admin(AdminError::Rest(RestError::Refused { status: 503, .. }))) => {
                Ok(false)
            }
            reply => reply.map(|_| true),
        }
    }

    /// Makes the bookie refuse new entries, or take them again.
    ///
    /// # Errors
    ///
    /// [`RestError::BadReply`] if the bookie stays as it was, as it does while its disks are full.
    pub async fn set_read_only(&self, is_read_only: bool) -> Result<()> {
        let wanted = json!({ "readOnly": is_read_only });
        let reply = self.call(Method::PUT, "/api/v1/bookie/state/readonly", Some(wanted)).await?;
        match self.decode::<Value>(&reply)?["readOnly"].as_bool() {
            Some(now) if now == is_read_only => Ok(()),
            _ => Err(self.bad_reply("the bookie did not change its state; see its log")),
        }
    }

    /// Starts a garbage collection, which drops deleted ledgers, and returns without waiting for
    /// it. With `Some(compaction)` the bookie also runs that compaction, even if it is suspended.
    /// With `None` it runs the compactions that are not suspended.
    pub async fn collect_garbage(&self, compaction: Option<Compaction>) -> Result<()> {
        let body = compaction.map(|kind| {
            json!({ "forceMajor": kind == Compaction::Major, "forceMinor": kind == Compaction::Minor })
        });
        self.call(Method::PUT, GC, body).await.map(drop)
    }

    /// The garbage collectors. `DbLedgerStorage` has one for each ledger directory.
    pub async fn collectors(&self) -> Result<Vec<Collector>> {
        self.get("/api/v1/bookie/gc_details").await
    }

    /// Whether a kind of compaction is suspended.
    pub async fn is_suspended(&self, compaction: Compaction) -> Result<bool> {
        let key = format!("is{}GcSuspended", compaction.name());
        let states: BTreeMap<String, String> = self.get(SUSPEND).await?;
        let state = states.get(&key).and_then(|state| state.parse().ok());
        state.ok_or_else(|| self.bad_reply(format!("it has no {key}")))
    }

    /// Suspends a kind of compaction.
    pub async fn suspend(&self, compaction: Compaction) -> Result<()> {
        let body = json!({ format!("suspend{}", compaction.name()): true });
        self.call(Method::PUT, SUSPEND, Some(body)).await.map(drop)
    }

    /// Lets a kind of compaction run again.
    pub async fn resume(&self, compaction: Compaction) -> Result<()> {
        let body = json!({ format!("resume{}", compaction.name()): true });
        self.call(Method::PUT, "/api/v1/bookie/gc/resume_compaction", Some(body)).await.map(drop)
    }

    /// The settings that the bookie was given, without its defaults. Passwords read `(hidden)`.
    pub async fn config(&self) -> Result<BTreeMap<String, String>> {
        let mut config: BTreeMap<String, String> = self.get(CONFIG).await?;
        for (key, value) in &mut config {
            let key = key.to_ascii_lowercase();
            let is_secret = ["password", "passwd", "secret"].iter().any(|word| key.contains(word));
            if is_secret && !key.ends_with("path") {
                *value = "(hidden)".into();
            }
        }
        Ok(config)
    }

    /// Changes a setting until the bookie restarts. A bookie reads most settings only as it starts,
    /// and takes any key without complaint.
    pub async fn set_config(&self, key: impl AsRef<str>, value: impl AsRef<str>) -> Result<()> {
        let key = key.as_ref();
        let value = value.as_ref();
        self.call(Method::PUT, CONFIG, Some(json!({ key: value }))).await.map(drop)
    }

    /// The bookie's metrics in Prometheus's text format. It needs the Prometheus `statsProviderClass`.
    pub async fn metrics(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.call(Method::GET, "/metrics", None).await?).into_owned())
    }

    /// The names of the bookie's journals, entry logs and index files.
    pub async fn files(&self) -> Result<Vec<(FileKind, String)>> {
        let lists: BTreeMap<String, String> = self.get("/api/v1/bookie/list_disk_file").await?;
        let mut files = Vec::new();
        for (kind, key) in [
            (FileKind::Journal, "journal files"),
            (FileKind::EntryLog, "entrylog files"),
            (FileKind::Index, "index files"),
        ] {
            let list = lists.get(key).ok_or_else(|| self.bad_reply(format!("it has no {key}")))?;
            files.extend(list.split_terminator('\t').map(|name| (kind, name.to_owned())));
        }
        Ok(files)
    }

    /// The last log mark of each journal. Journal 0 means that nothing has been flushed yet.
    pub async fn last_marks(&self) -> Result<Vec<LogMark>> {
        // Each reads `"LastLogMark: Journal Id - 26(1a.txn)": "Pos - 512"`.
        let number = |text: &str| text.split_once(" - ")?.1.split('(').next()?.parse().ok();
        let marks: BTreeMap<String, String> = self.get("/api/v1/bookie/last_log_mark").await?;
        let mark = |(journal, offset): (&String, &String)| {
            Some(LogMark { journal: number(journal)?, offset: number(offset)? })
        };
        let marks: Option<_> = marks.iter().map(mark).collect();
        marks.ok_or_else(|| self.bad_reply("it holds no log marks"))
    }
}
