//! Finding missing and corrupt copies, and filling the gaps.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use curator_test::{BookKeeper, BookieSettings, Match, ZooKeeper, eventually};
use futures::TryStreamExt;
use ledger_client::admin::{Admin, AdminError, Damage, Harm, Safety, Scope, Verify};
use ledger_client::{BookieError, Error, LedgerId, MetadataFormat};

use super::{assert_refused, client_on, codes, doctor_of, id, written};
use crate::support::{Rig, SHORT, V3_READ, Wreck, append, assert_entries, payload, v3};

/// Each damage as its code, its first and last entry, and how many entries it has.
async fn found(verify: Verify) -> Vec<(&'static str, u64, u64, u64)> {
    let mut all = Vec::new();
    let summary = verify.run(|damage| all.push(damage)).await.unwrap();
    assert_eq!(summary.is_sound(), all.is_empty());
    let describe = |Damage { harm, entries, count, .. }| {
        let (first, last) = entries.map_or((0, 0), |it| (it.start().0, it.end().0));
        (harm.code(), first, last, count)
    };
    all.into_iter().map(describe).collect()
}

async fn damage(admin: &Admin) -> Vec<(&'static str, u64, u64, u64)> {
    found(admin.verify(Scope::All)).await
}

#[tokio::test]
async fn a_sound_ledger_costs_one_read_for_each_copy_and_no_other_request() {
    let rig = Rig::take().await;
    // A late confirmation by the writer would be counted too.
    let bk = rig.client_with(crate::support::patient().publish_delay(None)).await;
    let ledger = written(&bk, 3, 2, 300).await.close().await.unwrap().id();
    rig.bookies().iter().for_each(|bookie| bookie.proxy().clear_frames());

    let summary =
        bk.admin().verify(Scope::Ledger(ledger)).run(|damage| panic!("{damage}")).await.unwrap();
    assert_eq!((summary.ledgers, summary.entries), (1, 300));
    assert_eq!(rig.count(&Match::requests()), 600);
    assert_eq!(rig.count(&v3(Match::requests(), V3_READ)), 600);
}

#[tokio::test]
async fn the_doctor_samples_a_large_ledger_and_says_so() {
    let site = Wreck::new(2).await;
    let bk = client_on(&site, &[0, 1]).await;
    // The length of an open ledger is not known, so one with this many entries counts as large.
    let writer = written(&bk, 2, 2, 2400).await;
    let is_candid = async || {
        let passed = doctor_of(&site).run().await.unwrap().passed;
        passed.concat().contains("1 of 1 ledgers were only sampled")
    };
    eventually("the doctor says what it has not checked", is_candid).await;
    site.bookie(0).proxy().clear_frames();
    assert!(is_candid().await);
    let reads = site.bookie(0).proxy().count(v3(Match::requests(), V3_READ));
    assert!((16..32).contains(&reads), "two entries at each of eight points took {reads} reads");

    site.return_empty(0).await;
    assert_eq!(codes(&doctor_of(&site)).await, ["copies-missing"]);
    drop(writer);
}

#[tokio::test]
async fn a_sample_finds_a_bad_copy_far_from_the_edges_of_its_fragment() {
    let site = Wreck::new(2).await;
    let (bk, bookie) = (client_on(&site, &[0, 1]).await, site.bookie(0));
    let add = Match::requests().when(|frame| frame.body.ends_with(&payload(1200)));
    let spoiled = bookie.proxy().on(add).rewrite(|body| *body.last_mut().unwrap() ^= 1);
    let _writer = written(&bk, 2, 2, 2400).await;
    assert!(spoiled.has_fired());
    let confirmed = async || bk.admin().verify(Scope::All).run(drop).await.unwrap().entries;
    eventually("all are confirmed", async || confirmed().await == 2400).await;
    assert_eq!(damage(&bk.admin()).await, [("corrupt", 1200, 1200, 1)]);

    bookie.proxy().clear_frames();
    assert_eq!(codes(&doctor_of(&site)).await, ["copies-missing"]);
    let reads = bookie.proxy().count(v3(Match::requests(), V3_READ));
    assert!(reads < 100, "{reads} reads are more than a sample");
}

/// The scenario `holes`, with a hole that Java's auditor does not see.
#[tokio::test]
async fn a_repair_needs_no_spare_keeps_its_rate_and_resumes_where_it_was_cut_off() {
    let site = Wreck::new(3).await;
    let (bk, bookie) = (client_on(&site, &[0, 1, 2]).await, site.bookie(0));
    let (admin, closed) = (bk.admin(), written(&bk, 3, 2, 300).await.close().await.unwrap());
    site.return_empty(0).await;
    assert_eq!(damage(&admin).await, [("missing", 0, 299, 200)]);

    // Two adds are lost on the way.
    let slow = site.client_with(crate::support::patient().request_timeout(SHORT)).await.admin();
    let lost =
        [51, 120].map(|skip| bookie.proxy().on(v3(Match::requests(), 2)).skip(skip).discard());
    assert_refused!(slow.repair(Scope::All).await, AdminError::Incomplete(_));
    assert!(lost.iter().all(|rule| rule.has_fired()));
    let holes = damage(&admin).await;
    assert!(
        matches!(holes[..], [("missing", 1.., ..299, 1), ("missing", 1.., ..299, 1)]),
        "{holes:?}"
    );
    assert_eq!(codes(&doctor_of(&site)).await, ["copies-missing"]);

    let report = admin.repair(Scope::Bookie(id(&bookie))).await.unwrap();
    assert_eq!((report.changed, report.entries), (1, 2));
    assert_eq!(bookie.entries(closed.id().0).await.len(), 200);
    assert_eq!(bk.ledger_metadata(closed.id()).await.unwrap(), closed);
    assert_eq!(codes(&doctor_of(&site)).await, [""; 0]);
    assert_eq!(admin.repair(Scope::All).await.unwrap().changed, 0);

    site.return_empty(0).await;
    let (started, rate) = (Instant::now(), NonZeroU64::new(120_000).unwrap());
    let report = admin.repair(Scope::All).rate(rate).await.unwrap();
    assert!(report.bytes > 50_000 && started.elapsed() > Duration::from_millis(300));
}

#[tokio::test]
async fn an_open_ledger_is_repaired_beside_its_writer() {
    let site = Wreck::new(3).await;
    let bk = client_on(&site, &[0, 1, 2]).await;
    let (admin, writer) = (bk.admin(), written(&bk, 2, 2, 20).await);
    site.return_empty(1).await;
    eventually("all are confirmed", async || damage(&admin).await == [("missing", 0, 19, 20)])
        .await;
    assert_eq!(admin.repair(Scope::All).await.unwrap().entries, 20);
    append(&writer, 20..25).await.unwrap();

    let last = writer.metadata().fragments().last().unwrap().ensemble[0].clone();
    assert_eq!(last, id(&site.bookie(0)));
    site.lose(0).await;
    assert_refused!(admin.repair(Scope::All).await, AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::Admin(AdminError::StillOpen { .. }))]));
    assert!(!bk.ledger_metadata(writer.id()).await.unwrap().is_closed());
}

#[tokio::test]
async fn a_silent_bookie_of_an_open_ledger_is_reported_even_if_it_has_no_entry_to_read() {
    let site = Wreck::new(3).await;
    let bk = client_on(&site, &[0, 1, 2]).await;
    let writer = written(&bk, 3, 2, 1).await;
    let hasty = site.client_with(crate::support::patient().request_timeout(SHORT)).await.admin();
    let _silence = site.bookie(2).proxy().on(v3(Match::requests(), V3_READ)).discard();
    let mut silent = Vec::new();
    let note = |damage: Damage| {
        if let Harm::Short { bookie, cause: BookieError::Timeout } = damage.harm {
            silent.push(bookie);
        }
    };
    hasty.verify(Scope::Ledger(writer.id())).run(note).await.unwrap();
    assert!(silent.contains(&id(&site.bookie(2))), "{silent:?}");
}

#[tokio::test]
async fn entries_are_lost_only_once_their_bookie_is_gone_and_given_up_only_on_request() {
    let site = Wreck::new(4).await;
    let bk = client_on(&site, &[0, 1, 2, 3]).await;
    let (admin, closed) = (bk.admin(), written(&bk, 3, 2, 6).await.close().await.unwrap());
    let read = async || bk.admin().open_ledger(closed.id()).await?.await?.read_entry(3).await;
    for index in [0, 1] {
        site.bookie(index).stop().await;
    }
    let [first, second] = [("unanswered", 0, 5, 4), ("unanswered", 0, 4, 4)];
    let expected = [first, second, ("unavailable", 0, 0, 1), ("unavailable", 3, 3, 1)];
    assert_eq!(damage(&admin).await, expected);
    assert!(!read().await.unwrap_err().is_lost());
    let stopped = ["bookie-stopped", "bookie-stopped", "entries-unavailable"];
    assert_eq!(codes(&doctor_of(&site)).await, stopped);
    assert_refused!(admin.repair(Scope::All).accept_loss().await, AdminError::Incomplete(report) if report.lost == 0);

    for index in [0, 1] {
        site.lose(index).await;
    }
    assert_eq!(
        damage(&admin).await[1..],
        [("gone", 0, 4, 4), ("lost", 0, 0, 1), ("lost", 3, 3, 1)]
    );
    assert!(read().await.unwrap_err().is_lost());
    assert_eq!(codes(&doctor_of(&site)).await, ["bookie-gone", "bookie-gone", "entries-lost"]);
    assert!(admin.repair(Scope::All).await.unwrap_err().is_lost());
    assert_eq!(bk.ledger_metadata(closed.id()).await.unwrap(), closed);

    site.add_bookie(BookieSettings::default()).await;
    let admin = site.client().await.admin();
    assert_eq!(admin.repair(Scope::All).accept_loss().await.unwrap().entries, 4);
    let left = damage(&admin).await;
    assert!(left.iter().all(|(_, first, last, _)| first == last && first % 3 == 0), "{left:?}");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_reported_and_stops_no_other() {
    let site = Wreck::new(1).await;
    let bk = site.client().await;
    let [first, _] = [written(&bk, 1, 1, 1).await, written(&bk, 1, 1, 1).await];
    let path = format!("{}/00/0000/L{:04}", site.root(), first.id().0);
    bk.zookeeper().set(path, "nonsense").await.unwrap();
    let is_first = |it: Damage| {
        assert!(matches!(it.harm, Harm::Unchecked(_)) && it.ledger == Some(first.id()))
    };
    let summary = bk.admin().verify(Scope::All).run(is_first).await.unwrap();
    assert_eq!((summary.ledgers, summary.unchecked), (2, 1));
    assert_eq!(codes(&doctor_of(&site)).await, ["check-failed"]);
    assert_eq!(codes(&doctor_of(&site).skip_ledgers()).await, [""; 0]);
}

/// A closed ledger that has three entries on the bookie `on`, and should have them on the other too.
async fn with_one_copy(cluster: &BookKeeper, on: usize) -> LedgerId {
    let bk = client_on(cluster, &[on]).await;
    let create = bk.create_ledger().quorum(1, 1, 1).metadata_format(MetadataFormat::V2);
    let writer = create.await.unwrap();
    append(&writer, 0..3).await.unwrap();
    let ledger = writer.close().await.unwrap().id();
    let record =
        String::from_utf8(bk.admin().export_metadata(ledger).await.unwrap().into()).unwrap();
    let other = format!("ensembleMember: \"{}\"\nfirstEntryId", cluster.bookie(1 - on).id());
    let wider = record.replace("Size: 1", "Size: 2").replace("firstEntryId", &other);
    bk.admin().restore_metadata(ledger, wider.as_bytes(), Safety::Forced).await.unwrap();
    ledger
}

#[tokio::test]
async fn real_bookies_on_both_storages_with_corrupt_copies_and_with_no_room() {
    let cluster = BookKeeper::builder().bookies(1).start(ZooKeeper::shared().await).await;
    let storage = "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage";
    let db = (BookieSettings::default().property("ledgerStorageClass", storage))
        .property("dbStorage_writeCacheMaxSizeMb", 16)
        .property("dbStorage_readAheadCacheMaxSizeMb", 16)
        .property("dbStorage_rocksDB_blockCacheSize", 8 << 20);
    let (sorted, db) = (cluster.bookie(0), cluster.add_bookie(db).await);
    let bk = client_on(&cluster, &[0, 1]).await;
    let (admin, whole) = (bk.admin(), written(&bk, 2, 2, 9).await.close().await.unwrap().id());
    let short = with_one_copy(&cluster, 0).await;

    assert_eq!(damage(&admin).await, [("missing", 0, 2, 3)]);
    admin.verify(Scope::All).run(|it| assert_eq!(it.ledger, Some(short))).await.unwrap();
    assert_eq!(admin.repair(Scope::Ledger(short)).await.unwrap().entries, 3);

    sorted.stop().await;
    // The journal is replayed at the start, so its copy is spoilt too.
    let folders = [sorted.ledger_dir(), sorted.journal_dir()].map(|dir| dir.join("current"));
    for file in folders.iter().flat_map(|folder| folder.read_dir().unwrap()) {
        let (path, text) = (file.unwrap().path(), payload(7));
        if let Ok(mut bytes) = std::fs::read(&path)
            && let Some(at) = bytes.windows(text.len()).position(|window| window == text)
        {
            bytes[at] ^= 1;
            std::fs::write(path, bytes).unwrap();
        }
    }
    sorted.start().await;
    let verify = || admin.verify(Scope::Ledger(whole));
    assert_eq!(found(verify()).await, [("corrupt", 7, 7, 1)]);
    // This bookie serves the new copy only once it has flushed it, and there is no spare.
    assert_refused!(admin.repair(Scope::Ledger(whole)).await, AdminError::Incomplete(report) if report.entries == 1);
    sorted.stop().await;
    sorted.set_property("forceReadOnlyBookie", true);
    sorted.start().await;
    assert_eq!(found(verify()).await, []);

    // The scenario `readonly`. To the client, the bookie has turned read-only since it was chosen.
    let [read_only, writable] =
        ["readonly/", ""].map(|part| format!("{}/available/{part}{}", cluster.root(), sorted.id()));
    let zk = bk.zookeeper();
    zk.create(writable).data(zk.get(&read_only).await.unwrap().data).await.unwrap();
    zk.delete(read_only).await.unwrap();
    let lone = written(&client_on(&cluster, &[1]).await, 1, 1, 5).await.close().await.unwrap().id();
    assert_refused!(admin.rereplicate([id(&db)]).ledger(lone).await, AdminError::Incomplete(report) if report.failures[0].1.to_string().contains(&BookieError::ReadOnly.to_string()));
    assert_eq!(admin.read_from(&id(&sorted), lone, ..).try_next().await.unwrap(), None);
    assert_entries(admin.open_ledger(lone).await.unwrap().await.unwrap().read(..), 0..5).await;
}

/// A bookie never frees the index pages that it has read for a list of a ledger's entries, and hangs
/// once it has no others. So nothing may ask for such lists.
#[tokio::test]
async fn a_real_bookie_still_works_after_more_ledgers_were_checked_than_it_has_index_pages() {
    const PAGES: usize = 8;
    let cluster = BookKeeper::builder().bookies(1).property("pageLimit", PAGES);
    let cluster = cluster.start(ZooKeeper::shared().await).await;
    let bk = client_on(&cluster, &[0]).await;
    let mut ledgers = Vec::new();
    for _ in 0..3 * PAGES {
        ledgers.push(written(&bk, 1, 1, 3).await.close().await.unwrap().id());
    }
    // The bookie indexes its entries when it stops.
    cluster.bookie(0).stop().await;
    cluster.bookie(0).start().await;

    let bk = client_on(&cluster, &[0]).await;
    assert_eq!(damage(&bk.admin()).await, []);
    assert_eq!(bk.admin().repair(Scope::All).await.unwrap().changed, 0);
    assert!(!codes(&doctor_of(&cluster)).await.contains(&"check-failed"));
    for ledger in ledgers {
        let reader = bk.admin().open_ledger(ledger).await.unwrap().await.unwrap();
        assert_entries(reader.read(..), 0..3).await;
    }
}

#[tokio::test]
async fn the_copies_that_a_read_only_bookie_lacks_go_to_another() {
    let site = Wreck::new(3).await;
    let bk = client_on(&site, &[0, 1, 2]).await;
    let (admin, ledger) = (bk.admin(), written(&bk, 2, 2, 9).await.close().await.unwrap().id());
    site.bookie(0).set_property("forceReadOnlyBookie", true);
    site.return_empty(0).await;
    assert_eq!(admin.repair(Scope::All).await.unwrap().changed, 1);
    assert_eq!(site.bookie(0).entries(ledger.0).await, [0; 0]);
    assert_eq!(site.bookie(2).entries(ledger.0).await.len(), 9);
    assert_eq!(damage(&admin).await, []);
}

#[tokio::test]
async fn a_record_without_a_label_is_refused_where_anything_contradicts_it() {
    let site = Wreck::new(1).await;
    let bk = site.client().await;
    let first = written(&bk, 1, 1, 3).await.close().await.unwrap().id();
    // It starts with the same entries, and a later one shows that it goes on.
    let second = written(&bk, 1, 1, 5).await;
    append(&second, 5..6).await.unwrap();
    let second = second.close().await.unwrap().id();
    let record = bk.zookeeper().get(format!("{}/00/0000/L{:04}", site.root(), first.0)).await;
    let (admin, record) = (bk.admin(), record.unwrap().data);
    let refused = async |cause: &str| {
        let restored = admin.restore_metadata(second, &record, Safety::Forced).await;
        assert_refused!(restored, AdminError::WrongRecord { reason, .. } if reason.contains(cause));
    };
    refused("other properties").await;
    bk.delete_ledger(second).await.unwrap();
    refused(&format!("that of ledger {first}")).await;
    bk.delete_ledger(first).await.unwrap();
    refused("does not end with").await;
    admin.restore_metadata(first, &record, Safety::Checked).await.unwrap();
}
