//! Looking at bookies, cookies and ledgers, and the self-tests.

use std::time::Duration;

use curator_test::{BookKeeper, Match, Op, ZooKeeper, eventually};
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::admin::{AdminError, BookieState, Cookie, Safety};
use ledger_client::curator_framework::retry::NTimes;
use ledger_client::{BookieError, Curator, Error, LedgerId, Quorum};

use super::lifecycle::invent_ledgers;
use super::{assert_refused, client_on, empty_cluster, id, last_progress, ledger_requests};
use super::{session, written};
use crate::support::{Rig, V3_READ, Wreck, assert_entries, client, client_behind_proxy};
use crate::support::{patient, payload, v3};

#[tokio::test]
async fn bookies_tell_their_endpoints_disks_and_cookies() {
    let (cluster, admin) = (BookKeeper::shared().await, client().await.admin());
    let (known, disks) = (admin.bookies().await.unwrap(), admin.disks().await.unwrap());
    assert_eq!((known.len(), disks.len(), admin.info().await.unwrap().writable), (4, 4, 4));
    assert!(known.iter().all(|bookie| bookie.state() == BookieState::Writable));
    for bookie in cluster.bookies() {
        let space = disks[&id(&bookie)].clone().unwrap();
        assert!(0 < space.free && space.free < space.total, "{space:?}");
        let endpoints = admin.bookie(&id(&bookie)).await.unwrap().endpoints;
        assert_eq!((&*endpoints[0].id, &*endpoints[0].protocol), ("bookie", "bookie-rpc"));
        assert_eq!(endpoints[0].address.as_ref().unwrap().port, bookie.address().port());

        let cookie = admin.cookie(&id(&bookie)).await.unwrap();
        assert_eq!(cookie.ledger_dirs, [bookie.ledger_dir().display().to_string()]);
        assert_eq!(cookie.instance_id, admin.root().instance_id().await.unwrap());
        for path in ["", "current", "current/VERSION"] {
            assert_eq!(Cookie::read(bookie.ledger_dir().join(path)).unwrap(), cookie);
        }
        assert_refused!(
            admin.update_cookie(&cookie, Safety::Checked).await,
            AdminError::BookiesRunning { .. }
        );
    }
}

#[tokio::test]
async fn the_self_tests_notice_a_bad_bookie_and_leave_no_ledger() {
    let rig = Rig::take().await;
    let (bk, (observe, progress)) = (rig.client().await, last_progress());
    let (admin, bookie) = (bk.admin().on_progress(observe), id(&rig.bookie(0)));
    let count = async || bk.list_ledgers().count().await;
    let before = count().await;

    assert_eq!(admin.simple_test(Quorum::default(), 300).await.unwrap().entries, 300);
    assert_eq!(progress.lock().map(|last| (last.stage, last.done)), Some(("reading entries", 300)));
    admin.sanity_test(&bookie, 10).await.unwrap();
    assert_refused!(
        admin.sanity_test(&"typo:1".parse().unwrap(), 1).await,
        AdminError::NotRunning { .. }
    );

    let reads = Match::replies().when(|frame| frame.body.len() > 100);
    let rule = rig.bookie(0).proxy().on(reads).rewrite(|body| {
        let middle = body.len() - 50;
        body[middle] ^= 1;
    });
    let damaged = admin.sanity_test(&bookie, 10).await;
    assert!(
        matches!(damaged, Err(Error::Bookie { source: BookieError::Corrupt, .. })),
        "{damaged:?}"
    );
    drop(rule);
    rig.bookie(0).proxy().sever();
    assert!(admin.sanity_test(&bookie, 10).await.is_err(), "no other bookie stands in");
    assert!(admin.disks().await.unwrap()[&bookie].is_err());
    assert_eq!(count().await, before);

    let (add, other) = (rig.bookie(1).proxy().on(Match::requests()).hold(), id(&rig.bookie(1)));
    tokio::select! {
        outcome = admin.sanity_test(&other, 1) => panic!("it ended with {outcome:?}"),
        _ = add.fired() => {}
    }
    eventually("the dropped test's ledger is deleted", async || count().await == before).await;
}

#[tokio::test]
async fn exported_metadata_brings_a_deleted_ledger_back() {
    let cluster = BookKeeper::shared().await;
    let bk = client_on(cluster, &[0, 1]).await;
    let (admin, writer) = (bk.admin(), written(&bk, 2, 1, 9).await);
    let (ledger, open) = (writer.id(), admin.export_metadata(writer.id()).await.unwrap());
    writer.close().await.unwrap();
    let closed = admin.export_metadata(ledger).await.unwrap();
    let overwrite = admin.restore_metadata(ledger, &open, Safety::Checked).await;
    assert!(matches!(overwrite, Err(Error::LedgerExists { .. })));
    let nonsense = admin.restore_metadata(ledger, b"nonsense", Safety::Forced).await;
    assert!(matches!(nonsense, Err(Error::InvalidArgument(_))));

    bk.delete_ledger(ledger).await.unwrap();
    admin.restore_metadata(ledger, &open, Safety::Checked).await.unwrap();
    admin.restore_metadata(ledger, &closed, Safety::Forced).await.unwrap();
    let reader = admin.open_ledger(ledger).await.unwrap().await.unwrap();
    assert!(reader.metadata().is_closed());
    assert_entries(reader.read(..), 0..9).await;
    let odd = admin.read_from(&id(&cluster.bookie(1)), ledger, 2..=6).map_ok(|entry| entry.id().0);
    assert_eq!(odd.try_collect::<Vec<_>>().await.unwrap(), [3, 5]);
}

#[tokio::test]
async fn one_bookie_is_asked_for_many_small_entries_at_once_and_for_few_large_ones() {
    let site = Wreck::new(1).await;
    let (bk, bookie) = (client_on(&site, &[0]).await, site.bookie(0));
    let ledger = written(&bk, 1, 1, 1000).await.close().await.unwrap().id();
    // How many entries have been read ahead when the caller gets entry 504, which begins a round.
    // One more read asks for the bookie's newest entry.
    let sent_with = async |read_ahead_bytes| {
        let admin = site.client_with(patient().read_ahead_bytes(read_ahead_bytes)).await.admin();
        bookie.proxy().clear_frames();
        let mut entries = admin.read_from(&id(&bookie), ledger, ..);
        let first: Vec<_> = entries.by_ref().take(505).try_collect().await.unwrap();
        let sent = bookie.proxy().count(v3(Match::requests(), V3_READ));
        let all = stream::iter(first).map(Ok).chain(entries);
        let all: Vec<_> = all.map_ok(|entry| entry.into_payload()).try_collect().await.unwrap();
        assert_eq!(all, Vec::from_iter((0..1000).map(payload)));
        sent - 1 - 505
    };
    assert_eq!((sent_with(8 << 20).await, sent_with(1).await), (127, 7));
}

#[tokio::test]
async fn a_damaged_record_hides_no_other_ledger_and_keeps_the_cookie() {
    let cluster = empty_cluster().await;
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let (admin, gone, new) = (bk.admin(), "gone:1".parse().unwrap(), "new:1".parse().unwrap());
    invent_ledgers(&bk, 0..600).await;
    let zk = bk.zookeeper();
    zk.set(format!("{}/00/0000/L0000", cluster.root()), "damaged").await.unwrap();

    let listed: Vec<_> =
        admin.ledgers().map(|ledger| ledger.ok().map(|ledger| ledger.id().0)).collect().await;
    assert_eq!(listed, Vec::from_iter((0..600).map(|id| (id != 0).then_some(id))));
    assert_refused!(
        admin.rename_bookie(&gone, &new, Safety::Forced).await,
        AdminError::Incomplete(report) if report.changed == 599 && report.failures[0].0 == LedgerId(0)
    );
    zk.create(format!("{}/cookies/gone:1", cluster.root())).with_parents().await.unwrap();
    let deleted = admin.delete_cookie(&gone, Safety::Checked).await;
    assert!(matches!(deleted, Err(Error::BadMetadata { .. })), "{deleted:?}");
    admin.delete_cookie(&gone, Safety::Forced).await.unwrap();
    assert_refused!(admin.delete_cookie(&gone, Safety::Forced).await, AdminError::NoCookie { .. });
    assert!(admin.set_lost_bookie_delay(Duration::from_millis(1500)).await.is_err());
}

#[tokio::test]
async fn a_cookie_stays_if_its_bookie_was_up_while_the_ledgers_were_searched() {
    let cluster = empty_cluster().await;
    let ((bk, proxy), zk) = (client_behind_proxy(cluster.root()).await, session().await);
    let (admin, bookie) = (bk.admin(), "flapping:1".parse().unwrap());
    let [registration, cookie] =
        ["available", "cookies"].map(|parent| format!("{}/{parent}/{bookie}", cluster.root()));
    zk.create(&cookie).with_parents().await.unwrap();
    invent_ledgers(&bk, 0..1).await;

    let search = proxy.on(ledger_requests(&cluster)).hold();
    let flap = async {
        search.fired().await;
        zk.create(&registration).await.unwrap();
        zk.delete(&registration).await.unwrap();
        search.release();
    };
    let (deleted, ()) = tokio::join!(admin.delete_cookie(&bookie, Safety::Checked), flap);
    assert_refused!(deleted, AdminError::BookiesRunning { .. });
    admin.delete_cookie(&bookie, Safety::Checked).await.unwrap();
}

#[tokio::test]
async fn a_self_test_that_fails_to_delete_its_ledger_leaves_that_to_the_background() {
    let (cluster, proxy) = (BookKeeper::shared().await, ZooKeeper::shared().await.proxy());
    let zk = Curator::builder(proxy.connect_string()).retry_policy(NTimes::never());
    let bk = patient().build(&zk.connect().await.unwrap(), cluster.root()).await.unwrap();
    let delete = proxy.on(ledger_requests(cluster).when(|frame| frame.op == Op::Delete)).cut();
    let outcome = bk.admin().sanity_test(&id(&cluster.bookie(0)), 1).await;
    assert!(matches!(outcome, Err(Error::ZooKeeper(_))), "{outcome:?}");
    let (delete, zk) = (delete.fired().await, session().await);
    let ledger = delete.path().unwrap();
    eventually("the ledger is deleted", async || zk.exists(ledger).await.unwrap().is_none()).await;
}

#[tokio::test]
async fn two_audits_can_be_triggered_at_once() {
    let cluster = empty_cluster().await;
    let (slow, proxy) = client_behind_proxy(cluster.root()).await;
    let (slow, bk) = (slow.admin(), patient().connect(&cluster.uri()).await.unwrap());
    let vote = format!("{}/underreplication/auditorelection/V_0000000000", cluster.root());
    bk.zookeeper().create(vote).data("bookieId: \"a:1\"").with_parents().await.unwrap();
    bk.admin().set_lost_bookie_delay(Duration::from_secs(9)).await.unwrap();

    let set = proxy.on(Match::request(Op::Multi).path_contains("lostBookieRecoveryDelay")).hold();
    let rival = async {
        set.fired().await;
        bk.admin().trigger_audit().await.unwrap();
        set.release();
    };
    tokio::join!(slow.trigger_audit(), rival).0.unwrap();
}
