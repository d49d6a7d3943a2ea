//! `disk` and `rest`. The steps share one cluster, as each leaves what the next one needs.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod preparing;
mod reading;
mod rest;

use std::path::Path;

use curator_test::{BookKeeper, Bookie, BookieSettings, Port, ZooKeeper, eventually};
use ledger_client::admin::disk::{Content, FileKind, Files, Records};
use ledger_client::{DigestType, LedgerClient, LedgerId};
use serde_json::Value;

use crate::support::Ctl;

/// The version whose shell's output is parsed here.
const VERSION: &str = "4.18.2";
const ENTRIES: u64 = 12;

struct Rig {
    cluster: BookKeeper,
    /// It has index files, small entry logs and an HTTP server.
    bookie: Bookie,
    /// It has its index in RocksDB.
    db_bookie: Bookie,
    http: Port,
    bk: LedgerClient,
    ctl: Ctl,
    /// Each with the digest that its entries show on disk. Only the first is fenced.
    ledgers: Vec<(LedgerId, &'static str)>,
}

fn payload(entry: u64) -> String {
    format!("entry {entry:0>200}")
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl Rig {
    async fn start() -> Self {
        let cluster = (BookKeeper::builder().bookies(0).version(VERSION))
            .artifact(format!("org.apache.bookkeeper.http:vertx-http-server:{VERSION}"))
            .artifact(format!("org.apache.bookkeeper.stats:prometheus-metrics-provider:{VERSION}"))
            .property("ledgerStorageClass", "org.apache.bookkeeper.bookie.InterleavedLedgerStorage")
            .property("journalMaxBackups", 5)
            .property("fileInfoFormatVersionToWrite", 1)
            .property("flushInterval", 200)
            .start(ZooKeeper::shared().await)
            .await;
        let (http, package) = (Port::reserve().unwrap(), "org.apache.bookkeeper");
        let with_http = BookieSettings::default()
            .property("logSizeLimit", 4096)
            .property("httpServerEnabled", true)
            .property("httpServerClass", format!("{package}.http.vertx.VertxHttpServer"))
            .property("httpServerHost", "127.0.0.1")
            .property("httpServerPort", http.number())
            .property("httpServerKeyStorePassword", "hunter2")
            .property(
                "statsProviderClass",
                format!("{package}.stats.prometheus.PrometheusMetricsProvider"),
            )
            .property("prometheusStatsHttpEnable", false);
        let with_rocksdb = BookieSettings::default()
            .property("ledgerStorageClass", format!("{package}.bookie.storage.ldb.DbLedgerStorage"))
            .property("dbStorage_writeCacheMaxSizeMb", 8)
            .property("dbStorage_readAheadCacheMaxSizeMb", 8);
        let (bookie, db_bookie) =
            tokio::join!(cluster.add_bookie(with_http), cluster.add_bookie(with_rocksdb));
        let bk = LedgerClient::connect(&cluster.uri()).await.unwrap();
        let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", cluster.uri());
        let mut rig = Self { cluster, bookie, db_bookie, http, bk, ctl, ledgers: Vec::new() };
        rig.write().await;
        rig
    }

    async fn write(&mut self) {
        let mut writers = Vec::new();
        for (digest, password, shown) in [
            (DigestType::Crc32, "", "crc32"),
            (DigestType::Crc32c, "secret", "crc32c"),
            (DigestType::Hmac, "", "hmac"),
            (DigestType::Hmac, "secret", "unknown"),
        ] {
            // Ids above 255 have folders of their own for their index files.
            let id = LedgerId(0x1234a + self.ledgers.len() as u64);
            let create = self.bk.create_ledger().id(id).digest(digest).password(password);
            writers.push(create.quorum(2, 2, 2).await.unwrap());
            self.ledgers.push((id, shown));
        }
        for entry in 0..ENTRIES {
            for writer in &writers {
                writer.append(payload(entry)).await.unwrap();
            }
        }
        let last = (self.ledgers[0].0, Content::Confirmed(Some((ENTRIES - 1).into())));
        let is_announced = async || {
            let mut records = Records::of_journal(self.journal()).unwrap().flatten();
            records.any(|record| (record.ledger, record.content) == last)
        };
        eventually("the idle writer has announced its last entry", is_announced).await;
        self.bk.open_ledger(writers.remove(0).id()).recover().await.unwrap();
        for writer in writers {
            writer.close().await.unwrap();
        }
    }

    fn journal(&self) -> String {
        let mut files = Files::of(self.bookie.journal_dir()).unwrap().map(Result::unwrap);
        text(&files.find(|file| file.kind == FileKind::Journal).unwrap().path).into()
    }

    async fn objects(&self, arguments: &[&str]) -> Vec<Value> {
        self.ctl.run(&[&["--json"], arguments].concat()).await.ok().json()
    }
}

#[tokio::test]
async fn real_bookies_are_steered_read_and_prepared() {
    let rig = Rig::start().await;
    rest::state_and_configuration(&rig).await;
    rest::garbage_collection(&rig).await;
    rest::files_and_mark(&rig).await;
    preparing::running_bookies_are_refused(&rig).await;

    tokio::join!(rig.bookie.stop(), rig.db_bookie.stop());
    rest::stopped_bookie(&rig).await;
    let before = reading::contents(&rig);
    reading::payloads_and_filters(&rig).await;
    reading::torn_and_damaged_files(&rig).await;
    preparing::needed_data_is_refused(&rig).await;
    assert!(reading::contents(&rig) == before, "a reader or a refused command has written");
    reading::compare_with_java(&rig).await;

    preparing::rename_and_expand_then_format(&rig).await;
}
