//! Re-replication of single ledgers, under faults and beside their writers.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use curator_test::{Match, Op, ZooKeeper, eventually, within};
use futures::TryStreamExt;
use ledger_client::admin::{Admin, AdminError};
use ledger_client::curator_framework::CreateMode;
use ledger_client::{BookieId, Error, LedgerClient, LedgerId};

use super::{assert_refused, client_on, id, last_progress, lock_path, written};
use crate::support::{Rig, SHORT, append, assert_entries, client_behind_proxy, patient, payload};

/// The ids of the entries that one bookie has.
async fn held(admin: &Admin, bookie: &BookieId, ledger: LedgerId) -> Vec<u64> {
    let ids = admin.read_from(bookie, ledger, ..).map_ok(|entry| {
        assert_eq!(entry.payload(), payload(entry.id().0));
        entry.id().0
    });
    within("the bookie is read", ids.try_collect::<Vec<_>>()).await.expect("the bookie is up")
}

/// The ledger's ensembles, as indexes of the rig's bookies.
async fn ensembles(rig: &Rig, bk: &LedgerClient, ledger: LedgerId) -> Vec<Vec<usize>> {
    let index = |member: &BookieId| {
        rig.bookies().iter().position(|bookie| id(bookie) == *member).expect("known")
    };
    let metadata = bk.ledger_metadata(ledger).await.expect("the ledger exists");
    metadata
        .fragments()
        .iter()
        .map(|fragment| fragment.ensemble.iter().map(index).collect())
        .collect()
}

/// BOOKKEEPER-112.
#[tokio::test]
async fn a_ledger_that_is_written_to_the_lost_bookie_is_fenced_and_closed_first() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2, 3]).await;
    let writer = written(&bk, 3, 2, 900).await;
    let (observe, progress) = last_progress();
    let (admin, ledger) = (bk.admin().on_progress(observe), writer.id());
    let repair = || admin.rereplicate([id(&rig.bookie(0))]).ledger(ledger);

    assert_eq!(repair().skip_open().await.unwrap().skipped, 1);
    append(&writer, 900..903).await.unwrap();

    rig.bookie(0).proxy().sever();
    let report = repair().await.unwrap();
    assert!(writer.append("late").await.unwrap_err().is_fenced());
    assert_eq!(bk.ledger_metadata(ledger).await.unwrap().last_entry(), Some(902.into()));
    assert!(ensembles(&rig, &bk, ledger).await.iter().all(|ensemble| *ensemble == [3, 1, 2]));
    let expected: Vec<_> = (0..903).filter(|entry| entry % 3 != 1).collect();
    assert_eq!(held(&admin, &id(&rig.bookie(3)), ledger).await, expected);
    let last = progress.lock().unwrap();
    assert_eq!((report.changed, last.done, last.total, last.bytes), (1, 1, 1, report.bytes));
    assert!(report.entries > 0 && report.bytes > report.entries);
    assert_eq!(bk.zookeeper().exists(lock_path(&rig, ledger)).await.unwrap(), None);
}

/// BOOKKEEPER-667.
#[tokio::test]
async fn a_repair_and_the_writers_ensemble_change_both_survive() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2, 3]).await;
    let writer = written(&bk, 2, 2, 10).await;
    rig.bookie(0).proxy().sever();
    append(&writer, 10..20).await.unwrap();

    // The repair has read the metadata when the writer changes it, and then the other way round.
    let (repairer, zookeeper) = client_behind_proxy(rig.root()).await;
    let update = zookeeper.on(Match::request(Op::SetData)).hold();
    let repair = repairer.admin().rereplicate([id(&rig.bookie(0))]).ledger(writer.id());
    let repair = tokio::spawn(repair.into_future());
    update.fired().await;
    rig.bookie(2).proxy().sever();
    append(&writer, 20..30).await.unwrap();
    update.release();
    assert_eq!(within("the repair ends", repair).await.unwrap().unwrap().entries, 10);
    append(&writer, 30..40).await.unwrap();
    writer.close().await.unwrap();

    let found = ensembles(&rig, &bk, writer.id()).await;
    assert!(matches!(found[0][..], [2 | 3, 1]), "{found:?}");
    assert_eq!(found[1..], [[2, 1], [3, 1]]);
    rig.bookie(2).proxy().accept();
    rig.bookie(1).proxy().sever();
    assert_entries(
        bk.admin().open_ledger(writer.id()).await.unwrap().await.unwrap().read(..),
        0..40,
    )
    .await;
}

/// BookKeeper #4163.
#[tokio::test]
async fn copies_reach_a_bookie_on_which_the_ledger_is_fenced() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2]).await;
    let (admin, writer) = (bk.admin(), written(&bk, 2, 2, 10).await);
    rig.bookie(0).proxy().sever();
    append(&writer, 10..20).await.unwrap();
    admin.open_ledger(writer.id()).await.unwrap().recover().await.unwrap();

    admin.rereplicate([id(&rig.bookie(0))]).ledger(writer.id()).await.unwrap();
    assert_eq!(ensembles(&rig, &bk, writer.id()).await, [[2, 1], [2, 1]]);
    assert_eq!(held(&admin, &id(&rig.bookie(2)), writer.id()).await, Vec::from_iter(0..20));
}

/// BOOKKEEPER-742 and BookKeeper #3239.
#[tokio::test]
async fn an_empty_ledger_outlives_all_of_its_bookies() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2, 3]).await;
    let (admin, ledger) = (bk.admin(), written(&bk, 2, 2, 0).await.id());
    for bookie in [rig.bookie(0), rig.bookie(1)] {
        bookie.proxy().sever();
        let repairer = client_on(&rig, &[2, 3]).await.admin();
        assert_eq!(repairer.rereplicate([id(&bookie)]).ledger(ledger).await.unwrap().changed, 1);
    }
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[2, 3]]);
    assert_entries(
        admin.open_ledger(ledger).await.unwrap().recover().await.unwrap().read(..),
        0..0,
    )
    .await;
}

#[tokio::test]
async fn the_metadata_changes_only_for_a_complete_copy() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2]).await;
    let (admin, ledger) = (bk.admin(), written(&bk, 1, 1, 50).await.close().await.unwrap().id());
    let repair = || admin.rereplicate([id(&rig.bookie(0))]).ledger(ledger);

    rig.bookie(0).proxy().sever();
    assert_refused!(repair().await, AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::Unreadable { .. })]));
    rig.bookie(0).proxy().accept();
    let rules = [1, 2].map(|index| rig.bookie(index).proxy().on(Match::requests()).skip(20).cut());
    assert_refused!(repair().await, AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::NotEnoughBookies(_))]));
    assert!(rules.iter().all(|rule| rule.has_fired()));
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[0]]);

    // The only copy is on the bookie that leaves, and the first newcomer fails.
    let _rule = rig.bookie(1).proxy().on(Match::requests()).skip(20).cut();
    let (started, rate) = (Instant::now(), NonZeroU64::new(25_000).unwrap());
    let report = repair().rate(rate).await.unwrap();
    assert!(report.bytes > 12_000 && started.elapsed() > Duration::from_millis(300));
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[2]]);
    assert_eq!(held(&admin, &id(&rig.bookie(2)), ledger).await, Vec::from_iter(0..50));
}

#[tokio::test]
async fn a_repair_waits_for_the_replication_lock_and_leaves_none_when_dropped() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1]).await;
    let ledger = written(&bk, 1, 1, 5).await.close().await.unwrap().id();
    let (zk, lock) = (bk.zookeeper(), lock_path(&rig, ledger));
    let repair = |bk: &LedgerClient| bk.admin().rereplicate([id(&rig.bookie(0))]).ledger(ledger);

    zk.create(&lock).mode(CreateMode::Ephemeral).with_parents().await.unwrap();
    let hasty = patient().operation_timeout(SHORT / 10).build(zk, rig.root()).await.unwrap();
    assert_refused!(repair(&hasty).await, AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::Admin(AdminError::LedgerBusy { .. }))]));

    let add = rig.bookie(1).proxy().on(Match::requests()).hold();
    let running = tokio::spawn(repair(&bk).into_future());
    zk.delete(&lock).await.expect("another's lock is left alone");
    add.fired().await;
    assert!(zk.exists(&lock).await.unwrap().is_some());
    running.abort();
    eventually("the lock is gone", async || zk.exists(&lock).await.unwrap().is_none()).await;
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[0]]);
}

#[tokio::test]
async fn a_repair_takes_its_bookie_off_the_auditors_mark() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2, 3]).await;
    let ledger = written(&bk, 2, 2, 5).await.close().await.unwrap().id();
    let (lost, marks) = (
        [0, 1].map(|index| id(&rig.bookie(index))),
        format!("{}/underreplication/ledgers", rig.root()),
    );
    let mark = format!("{marks}/0000/0000/0000/{:04x}/urL{:010}", ledger.0, ledger.0);
    let text = format!("replica: \"{}\"\nreplica: \"{}\"\nctime: 5\n", lost[0], lost[1]);
    bk.zookeeper().create(mark).data(text).with_parents().await.unwrap();

    let admin = client_on(&rig, &[2, 3]).await.admin();
    admin.rereplicate([lost[0].clone()]).ledger(ledger).await.unwrap();
    assert_eq!(admin.under_replicated().try_next().await.unwrap().unwrap().missing, lost[1..]);
    admin.rereplicate(lost).ledger(ledger).await.unwrap();
    assert_eq!(bk.zookeeper().children(marks).await.unwrap().names, [""; 0]);
}

#[tokio::test]
async fn a_place_is_repaired_although_entries_of_other_places_are_lost() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2]).await;
    let (admin, ledger) = (bk.admin(), written(&bk, 2, 1, 41).await.close().await.unwrap().id());
    rig.bookie(1).proxy().sever();

    admin.rereplicate([id(&rig.bookie(0))]).ledger(ledger).await.unwrap();
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[2, 1]]);
    assert_eq!(held(&admin, &id(&rig.bookie(2)), ledger).await, Vec::from_iter((0..41).step_by(2)));
}

#[tokio::test]
async fn a_bookie_is_read_to_its_end_after_it_has_been_given_earlier_entries() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2]).await;
    let writer = written(&bk, 2, 2, 10).await;
    rig.bookie(0).proxy().sever();
    append(&writer, 10..30).await.unwrap();
    // This moves the later entries from its memory to its disk.
    rig.bookie(2).restart().await;

    let admin = client_on(&rig, &[2]).await.admin();
    admin.rereplicate([id(&rig.bookie(0))]).ledger(writer.id()).await.unwrap();
    assert_eq!(held(&admin, &id(&rig.bookie(2)), writer.id()).await, Vec::from_iter(0..30));
}

#[tokio::test]
async fn a_ledger_that_is_deleted_during_its_repair_is_no_failure() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1]).await;
    let ledger = written(&bk, 1, 1, 1).await.close().await.unwrap().id();
    let add = rig.bookie(1).proxy().on(Match::requests()).hold();
    let repair =
        tokio::spawn(bk.admin().rereplicate([id(&rig.bookie(0))]).ledger(ledger).into_future());
    add.fired().await;
    bk.delete_ledger(ledger).await.unwrap();
    rig.bookie(1).proxy().sever();
    assert_eq!(within("the repair ends", repair).await.unwrap().unwrap().changed, 0);
}

#[tokio::test]
async fn a_repair_outlasts_lost_replies_and_changes_nothing_once_its_lock_has_expired() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0]).await;
    let ledger = written(&bk, 1, 1, 1).await.close().await.unwrap().id();
    let (repairer, zookeeper) = client_behind_proxy(rig.root()).await;
    let repair = || repairer.admin().rereplicate([id(&rig.bookie(0))]).ledger(ledger);

    let read = rig.bookie(0).proxy().on(Match::requests()).hold();
    let running = tokio::spawn(repair().into_future());
    read.fired().await;
    let session = zookeeper.session().unwrap();
    ZooKeeper::shared().await.expire_session(session.id, &session.password).await;
    read.release();
    assert_refused!(within("the repair ends", running).await.unwrap(), AdminError::Incomplete(_));
    assert_eq!(ensembles(&rig, &bk, ledger).await, [[0]]);

    let marks = format!("{}/underreplication/ledgers", rig.root());
    let mark = format!("{marks}/0000/0000/0000/{:04x}/urL{:010}", ledger.0, ledger.0);
    let text = format!("replica: \"{}\"\nreplica: \"gone:1\"\n", id(&rig.bookie(0)));
    bk.zookeeper().create(&mark).data(text).with_parents().await.unwrap();
    let names_owner =
        |frame: &curator_test::Frame| frame.body.windows(8).any(|at| at == b"bookieId");
    let lost = [
        Match::request(Op::Multi).path_contains("locks/urL").when(names_owner),
        Match::request(Op::SetData).path_contains(format!("/L{:04}", ledger.0)),
        Match::request(Op::Multi).path_contains(&mark),
        // Only the creation of the lock holds its owner's name.
        Match::request(Op::Multi).path_contains("locks/urL").when(move |frame| !names_owner(frame)),
    ]
    .map(|request| zookeeper.on(request).lose_reply());
    let outcome = repair().await;
    let left = bk.zookeeper().get(&mark).await.unwrap().data;
    bk.zookeeper().delete(format!("{marks}/0000")).recursive().await.unwrap();
    assert_eq!(outcome.unwrap().changed, 1);
    assert_eq!(left, "replica: \"gone:1\"\n");
    assert!(lost.iter().all(|rule| rule.has_fired()));
    assert_eq!(bk.zookeeper().exists(lock_path(&rig, ledger)).await.unwrap(), None);
}
