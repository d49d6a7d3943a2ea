//! One cluster loses its bookies, each in another way, and keeps its ledgers.
#![expect(clippy::unwrap_used, reason = "the functions are the steps of one test")]

use std::time::Duration;

use curator_test::{BookKeeper, BookieSettings, PATIENCE, ZooKeeper, eventually_some};
use futures::TryStreamExt;
use ledger_client::admin::{Admin, AdminError, Cookie, Safety};
use ledger_client::{BookieId, Error, LedgerId};

use super::{assert_refused, client_on, doctor_of, id, written};
use crate::support::assert_entries;

async fn lose(cluster: &BookKeeper, index: usize) -> BookieId {
    let bookie = cluster.bookie(index);
    bookie.kill();
    bookie.unregister().await;
    id(&bookie)
}

async fn ledgers_on(admin: &Admin, bookie: &BookieId) -> Vec<LedgerId> {
    let ledgers = admin.ledgers_on(std::slice::from_ref(bookie));
    ledgers.map_ok(|ledger| ledger.id()).try_collect().await.expect("sound metadata")
}

/// The handle that stays open throughout is BookKeeper #4613.
#[tokio::test]
async fn ledgers_outlive_decommissioning_autorecovery_and_a_rename() {
    let cluster = (BookKeeper::builder().bookies(4))
        .property("lockReleaseOfFailedLedgerGracePeriod", 1000)
        .property("rwRereplicateBackoffMs", 200)
        .property("openLedgerRereplicationGracePeriod", 100)
        .start(ZooKeeper::shared().await)
        .await;
    let bk = client_on(&cluster, &[0, 1, 2, 3]).await;
    let full = written(&bk, 2, 2, 200).await.close().await.unwrap().id();
    let empty = written(&bk, 2, 2, 0).await.close().await.unwrap().id();
    let reader = bk.open_ledger(full).password("secret").await.unwrap();
    assert_entries(reader.read(..), 0..200).await;

    decommission_through_this_client(&cluster, &bk.admin(), [full, empty]).await;
    let open = written(&bk, 2, 2, 30).await.id();
    decommission_by_autorecovery(&cluster, &bk.admin()).await;
    assert_entries(reader.read(..), 0..200).await;
    rename(&cluster, &bk.admin()).await;

    // What is left are the copies that Java made and sealed anew, under the name that we gave.
    lose(&cluster, 2).await;
    for (ledger, entries) in [(full, 0..200), (empty, 0..0), (open, 0..30)] {
        assert_entries(bk.open_ledger(ledger).password("secret").await.unwrap().read(..), entries)
            .await;
    }
}

async fn decommission_through_this_client(
    cluster: &BookKeeper,
    admin: &Admin,
    ledgers: [LedgerId; 2],
) {
    let bookie = id(&cluster.bookie(0));
    assert_refused!(admin.decommission(bookie.clone()).await, AdminError::BookiesRunning { .. });
    assert_refused!(
        admin.delete_cookie(&bookie, Safety::Checked).await,
        AdminError::BookiesRunning { .. }
    );
    assert_refused!(
        admin.decommission("typo:1".parse().unwrap()).await,
        AdminError::UnknownBookie { .. }
    );
    lose(cluster, 0).await;
    assert_eq!(ledgers_on(admin, &bookie).await, ledgers);
    assert_refused!(
        admin.delete_cookie(&bookie, Safety::Checked).await,
        AdminError::BookieInUse { .. }
    );
    assert_refused!(
        admin.decommission(bookie.clone()).by_autorecovery(PATIENCE).await,
        AdminError::NoAuditor
    );
    // With no bookie to take the copies, the cookie stays.
    let stuck = client_on(cluster, &[1]).await.admin();
    assert_refused!(stuck.decommission(bookie.clone()).await, AdminError::Incomplete(report) if report.failed == 2);
    admin.cookie(&bookie).await.unwrap();

    let report = admin.decommission(bookie.clone()).await.unwrap();
    assert_eq!((report.changed, report.entries), (2, 200));
    assert_eq!(ledgers_on(admin, &bookie).await, []);
    assert_refused!(admin.cookie(&bookie).await, AdminError::NoCookie { .. });
}

async fn decommission_by_autorecovery(cluster: &BookKeeper, admin: &Admin) {
    let bk = client_on(cluster, &[1, 2, 3]).await;
    let too_wide = written(&bk, 3, 2, 9).await.close().await.unwrap().id();
    admin.set_lost_bookie_delay(Duration::from_hours(1)).await.unwrap();
    let bookie = lose(cluster, 1).await;
    let _java = cluster.auto_recovery().await;
    eventually_some("an auditor is elected", async || admin.auditor().await.unwrap()).await;

    // Only a trigger gets past the delay, and no bookie is left for the widest ledger.
    let mark = eventually_some("a worker tries the marked ledger", async || {
        admin.trigger_audit().await.unwrap();
        let marks: Vec<_> = admin.under_replicated().try_collect().await.unwrap();
        marks.into_iter().find(|mark| mark.ledger == too_wide && mark.worker.is_some())
    })
    .await;
    assert_eq!(mark.missing, std::slice::from_ref(&bookie));
    assert!(mark.since.is_some() && mark.worker.is_some_and(|worker| !worker.is_empty()));
    let findings = doctor_of(cluster).skip_ledgers().run().await.unwrap().findings;
    let codes: Vec<_> = findings.iter().map(|finding| finding.code()).collect();
    assert_eq!(codes, ["bookie-stopped", "under-replicated"]);
    let decommission = |patience| admin.decommission(bookie.clone()).by_autorecovery(patience);
    assert_refused!(decommission(Duration::from_millis(100)).await, AdminError::Stalled { .. });

    bk.delete_ledger(too_wide).await.unwrap();
    assert_eq!(decommission(2 * PATIENCE).await.unwrap().entries, 0, "Java has copied them all");
    assert_eq!(ledgers_on(admin, &bookie).await, []);
    assert_refused!(admin.cookie(&bookie).await, AdminError::NoCookie { .. });
    admin.disable_autorecovery().await.unwrap();
    assert_refused!(admin.trigger_audit().await, AdminError::AutoRecoveryDisabled);
}

/// The last bookie comes back on the same disks under another id, with cookies that we wrote.
async fn rename(cluster: &BookKeeper, admin: &Admin) {
    let (old, other, to) = (cluster.bookie(3), id(&cluster.bookie(2)), "renamed".parse().unwrap());
    let from = id(&old);
    let elsewhere = client_on(cluster, &[3]).await;
    let lone = written(&elsewhere, 1, 1, 4).await.close().await.unwrap().id();
    assert_refused!(
        admin.rename_bookie(&from, &to, Safety::Checked).await,
        AdminError::BookiesRunning { .. }
    );
    old.stop().await;
    old.unregister().await;
    assert_refused!(
        admin.rename_bookie(&from, &to, Safety::Checked).await,
        AdminError::NotRunning { .. }
    );

    let before = ledgers_on(admin, &from).await;
    let Err(Error::Admin(AdminError::Incomplete(report))) =
        admin.rename_bookie(&from, &other, Safety::Checked).await
    else {
        panic!("a bookie without the data was accepted");
    };
    assert_eq!((report.changed, report.failed), (0, 4));
    for (ledger, error) in report.failures {
        match error {
            Error::Admin(AdminError::CopyMissing { .. }) => assert_eq!(ledger, lone),
            other => {
                assert!(matches!(other, Error::Admin(AdminError::AlreadyMember { .. })), "{other}")
            }
        }
    }

    let cookie = Cookie { bookie: to.clone(), ..admin.cookie(&from).await.unwrap() };
    admin.create_cookie(&cookie, Safety::Checked).await.unwrap();
    for dir in [old.journal_dir(), old.ledger_dir()] {
        std::fs::write(dir.join("current/VERSION"), cookie.encode().unwrap()).unwrap();
    }
    let settings = (BookieSettings::default().id("renamed"))
        .property("journalDirectories", old.journal_dir().display())
        .property("ledgerDirectories", old.ledger_dir().display());
    cluster.add_bookie(settings).await;
    assert_eq!(admin.rename_bookie(&from, &to, Safety::Checked).await.unwrap().changed, 4);
    assert_eq!(ledgers_on(admin, &to).await, before);
    admin.delete_cookie(&from, Safety::Checked).await.unwrap();
}
