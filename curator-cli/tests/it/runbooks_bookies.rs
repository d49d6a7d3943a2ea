//! Follows the runbooks for bookies, one after the other, on one cluster of real bookies.
#![expect(clippy::unwrap_used, reason = "the functions are the steps of one test")]

use std::fs;

use curator_test::{BookKeeper, Bookie, PATIENCE, ZooKeeper};
use ledger_client::log::LogWriter;
use ledger_client::{Bookie as Candidate, BookieId, LedgerClient, PlacementPolicy, Quorum};

use crate::runbook::Runbook;
use crate::support::Ctl;

const SIX: &str = "0\n1\n2\n3\n4\n5\n";

/// Puts every ledger on the same bookies.
#[derive(Debug)]
struct Fixed(Vec<BookieId>);

impl PlacementPolicy for Fixed {
    fn place(&self, _: Quorum, _: &[Option<BookieId>], _: &[Candidate]) -> Option<Vec<BookieId>> {
        Some(self.0.clone())
    }
}

struct Site {
    cluster: BookKeeper,
    ctl: Ctl,
}

impl Site {
    /// A new log with six acknowledged records in a ledger that is still open, on these bookies.
    async fn log(&self, name: &str, bookies: &[usize]) -> (String, LogWriter) {
        let ids = bookies.iter().map(|index| self.cluster.bookie(*index).id().parse().unwrap());
        let builder =
            LedgerClient::builder().request_timeout(PATIENCE).placement(Fixed(ids.collect()));
        let bk = builder.connect(&self.cluster.uri()).await.unwrap();
        let (path, copies) = (format!("{}-logs/{name}", self.cluster.root()), bookies.len());
        let writer = bk.log(&path).unwrap().writer().quorum(copies, copies, copies).await.unwrap();
        for record in SIX.lines() {
            writer.append(record).await.unwrap();
        }
        (path, writer)
    }

    fn runbook(&self, title: &str, bookie: &Bookie) -> Runbook {
        let (mut book, ledgers) = (Runbook::open(title, &self.ctl), bookie.ledger_dir());
        book.set("BOOKIE", bookie.id()).set("DIR", ledgers.display());
        book.set("DIRS", format!("{} {}", bookie.journal_dir().display(), ledgers.display()));
        book
    }

    /// The codes of the doctor's findings about a bookie's disks, as it tells without the bookie's id.
    async fn findings(&self, bookie: &Bookie) -> Vec<String> {
        let dir = bookie.ledger_dir().display().to_string();
        let doctor = self.ctl.run(&["doctor", "--json", "--ensemble", "2", "--cookie", &dir]).await;
        let findings = doctor.fails(1, "").json();
        let codes = findings.iter().filter_map(|finding| finding["code"].as_str());
        codes
            .filter(|code| !["no-auditor", "bookie-stopped"].contains(code))
            .map(Into::into)
            .collect()
    }
}

#[tokio::test]
async fn a_cluster_keeps_its_records_through_every_runbook() {
    let cluster = BookKeeper::builder().start(ZooKeeper::shared().await).await;
    let site = Site { ctl: Ctl::bare().env("CURATOR_LEDGER_URI", cluster.uri()), cluster };
    let kept = [
        a_lost_disk(&site).await,
        a_bookie_that_will_not_start(&site).await,
        full_disks(&site).await,
    ];
    retiring_a_bookie(&site).await;
    lost_entries(&site).await;
    for log in kept {
        assert_eq!(site.ctl.ok(&["log", "read", &log]).await, SIX);
    }
}

async fn a_lost_disk(site: &Site) -> String {
    let ((log, _writer), bookie) = (site.log("disk", &[0, 1]).await, site.cluster.bookie(0));
    bookie.stop().await;
    let cookie = fs::read(bookie.ledger_dir().join("current/VERSION")).unwrap();
    fs::remove_dir_all(bookie.ledger_dir().join("current")).unwrap();
    assert!(bookie.try_start().await.is_err(), "the bookie agrees with the doctor");
    assert_eq!(site.findings(&bookie).await, ["disk-emptied"]);

    // Somebody puts the cookie back. Nothing that the doctor then says lets the bookie start.
    fs::create_dir_all(bookie.ledger_dir().join("current")).unwrap();
    fs::write(bookie.ledger_dir().join("current/VERSION"), cookie).unwrap();
    let mut book = site.runbook("A lost disk", &bookie);
    let said = book.attempt().await.fails(1, "").text();
    assert!(said.contains("do not start the bookie") && !said.contains("Start it"), "{said}");
    fs::remove_dir_all(bookie.ledger_dir().join("current")).unwrap();

    let said = book.step().await.fails(1, "").text();
    assert!(said.contains(&format!("bookie decommission {}`", bookie.id())), "{said}");
    book.step().await.ok();
    assert!(bookie.journal_dir().join("old/VERSION").exists());
    bookie.start().await;
    book.step().await.ok();
    book.finish();
    assert_eq!(site.ctl.ok(&["log", "recover", &log]).await, "6\n");
    log
}

async fn a_bookie_that_will_not_start(site: &Site) -> String {
    let ((log, writer), bookie) = (site.log("start", &[0, 1]).await, site.cluster.bookie(1));
    writer.close().await.unwrap();
    bookie.stop().await;
    assert_eq!(site.findings(&bookie).await, [""; 0]);
    let mut book = site.runbook("A bookie that will not start", &bookie);

    let file = bookie.ledger_dir().join("current/VERSION");
    let own = fs::read(&file).unwrap();
    fs::copy(site.cluster.bookie(2).ledger_dir().join("current/VERSION"), &file).unwrap();
    assert!(bookie.try_start().await.is_err(), "the bookie agrees with the doctor");
    assert_eq!(site.findings(&bookie).await, ["cookie-differs"]);
    assert!(book.attempt().await.fails(1, "").text().contains("mount its own disk"));
    fs::write(&file, own).unwrap();

    site.ctl.ok(&["bookie", "cookie", "delete", bookie.id(), "--force", "--yes"]).await;
    assert!(bookie.try_start().await.is_err(), "the bookie agrees with the doctor");
    assert!(bookie.log().contains("InvalidCookieException"));
    assert_eq!(site.findings(&bookie).await, ["bookie-gone", "cookie-unregistered"]);
    assert!(book.step().await.fails(1, "").text().contains("bookie cookie create"));
    book.step().await.ok();
    bookie.start().await;
    book.step().await.ok();
    book.finish();
    log
}

async fn full_disks(site: &Site) -> String {
    let ((old, writer), bookie) = (site.log("old", &[1, 2]).await, site.cluster.bookie(2));
    writer.close().await.unwrap();
    let (log, _writer) = site.log("full", &[1, 2]).await;
    // Any disk is fuller than this.
    for setting in ["diskUsageThreshold", "diskUsageWarnThreshold", "diskUsageLwmThreshold"] {
        bookie.set_property(setting, 0.000_001);
    }
    bookie.restart().await;
    let is_read_only = async || site.ctl.ok(&["bookie", "list"]).await.contains("read-only");
    curator_test::eventually("the bookie is read-only", is_read_only).await;
    let mut book = site.runbook("Full disks", &bookie);
    book.set("LOG", &old).set("BYTES", 0);

    assert!(book.step().await.ok().text().starts_with(&format!("{}\tread-only\n", bookie.id())));
    assert_eq!(book.step().await.ok().text(), "6\n");
    assert!(book.step().await.ok().text().starts_with("changed: 1\nskipped: 1\nfailed: 0\n"));
    book.step().await.ok();
    book.finish();
    log
}

/// The full bookie is read-only already, and still has the open ledger.
async fn retiring_a_bookie(site: &Site) {
    let bookie = site.cluster.bookie(2);
    let mut book = site.runbook("Retiring a bookie", &bookie);
    assert!(book.step().await.ok().text().contains(bookie.id()));
    assert!(book.step().await.ok().text().starts_with("changed: 1\nskipped: 0\nfailed: 0\n"));
    book.attempt().await.fails(4, "still registered");
    bookie.stop().await;
    book.step().await.ok();
    book.finish();
    assert!(!site.ctl.ok(&["bookie", "list"]).await.contains(bookie.id()));
}

/// Only one log has records that no other bookie has.
async fn lost_entries(site: &Site) {
    let (log, writer) = site.log("lost", &[1]).await;
    writer.close().await.unwrap();
    let ((_, _writer), bookie) = (site.log("lost", &[0]).await, site.cluster.bookie(0));
    bookie.wipe();
    bookie.unregister().await;
    site.ctl.run(&["bookie", "decommission", bookie.id(), "--yes"]).await.fails(1, "");
    site.ctl.run(&["log", "recover", &log, "--accept-loss", "--yes"]).await.fails(5, &log);
    let mut book = site.runbook("Lost entries", &bookie);
    book.set("LOG", &log);

    book.step().await.ok();
    let listed = book.step().await.fails(9, "").text();
    assert!(
        listed.lines().any(|line| line.starts_with("lost: ") && line.contains(&log)),
        "{listed}"
    );
    assert_eq!(book.step().await.ok().text(), format!("{}\n", 6 + (1_u64 << 32)));
    book.step().await.fails(0, "positions 6 to");
    assert_eq!(fs::read_to_string(book.folder().join("saved.txt")).unwrap(), SIX);
    book.attempt().await.fails(1, "not enough bookies");
    site.cluster.add_bookie(Default::default()).await;
    book.step().await.ok();
    book.finish();
    site.ctl.run(&["bookie", "ledgers", bookie.id()]).await.fails(3, "no bookie");
}
