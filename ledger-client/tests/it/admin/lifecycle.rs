//! Initialising, formatting and removing clusters.

use curator_test::{BookieSettings, Match, Op, ZooKeeper};
use futures::TryStreamExt;
use futures::future::try_join_all;
use ledger_client::admin::{AdminError, Cookie, CookieSource, Finding, Root, Safety};
use ledger_client::{Curator, Error, Layout, LedgerClient, Quorum};

use super::{assert_refused, codes, doctor_of, empty_cluster, id, last_progress};
use super::{ledger_requests, session, written};
use crate::support::{client_behind_proxy, patient};

/// Makes ledgers without bookies.
pub(super) async fn invent_ledgers(bk: &LedgerClient, ids: impl Iterator<Item = u64>) {
    let record =
        b"BookieMetadataFormatVersion\t2\nquorumSize: 1 ensembleSize: 1 length: 0 state: OPEN \
                   segment { ensembleMember: \"gone:1\" firstEntryId: 0 }";
    let admin = bk.admin();
    let restores = ids.map(|id| admin.restore_metadata(id.into(), record, Safety::Checked));
    try_join_all(restores).await.expect("the ids are free");
}

async fn children(zk: &Curator, path: &str) -> Vec<String> {
    let mut names = zk.children(path).await.expect("the node exists").names;
    names.sort();
    names
}

#[tokio::test]
async fn a_bookie_starts_on_what_we_initialise_and_after_a_format_only_with_empty_disks() {
    let cluster = empty_cluster().await;
    let root = Root::new(&session().await, cluster.root()).unwrap();
    root.nuke(root.instance_id().await.unwrap().as_deref()).await.unwrap();
    let doctor = doctor_of(&cluster);
    assert_eq!(codes(&doctor).await, ["unformatted"]);

    let first = root.init(Layout::Hierarchical).await.unwrap();
    assert_eq!(codes(&doctor).await, ["too-few-bookies"]);
    let bookie = cluster.add_bookie(BookieSettings::default()).await;
    let doctor = doctor.cookie_file(bookie.ledger_dir());
    assert_eq!(codes(&doctor).await, [""; 0]);
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let old = written(&bk, 1, 1, 3).await.close().await.unwrap().id();
    assert_refused!(root.format(Some(&first), None).await, AdminError::BookiesRunning { bookies } if bookies == [id(&bookie)]);
    assert_refused!(root.nuke(Some(&first)).await, AdminError::BookiesRunning { .. });
    bk.ledger_metadata(old).await.unwrap();

    bookie.kill();
    assert_eq!(
        codes(&doctor).await,
        ["bookie-unreachable", "entries-unavailable", "too-few-bookies"]
    );
    bookie.unregister().await;
    assert_eq!(codes(&doctor).await, ["bookie-stopped", "entries-unavailable", "too-few-bookies"]);

    let second = root.format(Some(&first), None).await.unwrap();
    let differs = Finding::InstanceIdDiffers {
        bookie: id(&bookie),
        place: CookieSource::File(bookie.ledger_dir()),
        found: first.clone(),
        cluster: Some(second.clone()),
    };
    assert!(doctor.run().await.unwrap().findings.contains(&differs));
    assert!(bookie.try_start().await.is_err(), "the bookie agrees with the doctor");

    bookie.wipe();
    bookie.start().await;
    assert_eq!(Cookie::read(bookie.journal_dir()).unwrap().instance_id, Some(second.clone()));
    let report = bk.admin().simple_test(Quorum::new(1, 1, 1).unwrap(), 10).await.unwrap();
    assert!(report.ledger > old, "ids are not used again");
    assert_eq!(bk.list_ledgers().try_next().await.unwrap(), None);

    bookie.set_property("forceReadOnlyBookie", true);
    bookie.restart().await;
    assert_eq!(codes(&doctor).await, ["bookie-read-only", "too-few-bookies"]);
    assert_eq!(bk.admin().info().await.unwrap().read_only, 1);
    assert_refused!(root.nuke(Some(&second)).await, AdminError::BookiesRunning { .. });
    assert!(matches!(bk.admin().sanity_test(&id(&bookie), 1).await, Err(Error::Bookie { .. })));
    assert_eq!(bk.list_ledgers().try_next().await.unwrap(), None);
}

#[tokio::test]
async fn only_the_clusters_own_nodes_are_removed() {
    let zk = session().await;
    for (layout, foreign) in [
        (Layout::Hierarchical, "00/0000/notes"),
        (Layout::LongHierarchical, "00/0000/L0001"),
        (Layout::Flat, "ID-card"),
    ] {
        let parent = ZooKeeper::shared().await.unique_path();
        let (observe, progress) = last_progress();
        let root = Root::new(&zk, format!("{parent}/a/ledgers/")).unwrap().on_progress(observe);
        let path = root.path();
        let first = root.init(layout).await.unwrap();
        assert_refused!(root.init(layout).await, AdminError::RootInUse { .. });
        let bk = patient().build(&zk, path).await.unwrap();
        assert_eq!(bk.layout(), layout);
        bk.reserve_ledger_id().await.unwrap();
        let large = if layout == Layout::Flat { 1 << 30 } else { 1 << 40 };
        invent_ledgers(&bk, (9_850..10_150).chain([large])).await;
        let mark = format!("{path}/underreplication/ledgers/0000/0000/0000/2710/urL0000010000");
        let (foreign, cookie) = (format!("{path}/{foreign}"), format!("{path}/cookies/gone:1"));
        for node in [&mark, &foreign, &cookie] {
            zk.create(node).with_parents().await.unwrap();
        }

        for wrong in [None, Some("other")] {
            assert_refused!(root.format(wrong, None).await, AdminError::WrongInstance { .. });
            assert_refused!(root.nuke(wrong).await, AdminError::WrongInstance { .. });
        }
        assert_refused!(root.nuke(Some(&first)).await, AdminError::ForeignNode { path } if foreign.starts_with(&path));
        assert_eq!(bk.admin().ledgers().try_collect::<Vec<_>>().await.unwrap().len(), 301);

        let second = root.format(Some(&first), None).await.unwrap();
        assert_eq!(progress.lock().map(|last| (last.done, last.total)), Some((301, 301)));
        assert_ne!(first, second);
        assert_eq!(bk.list_ledgers().try_next().await.unwrap(), None);
        assert_eq!(children(&zk, &format!("{path}/underreplication/ledgers")).await, [""; 0]);
        assert_eq!(zk.exists(&cookie).await.unwrap(), None);
        let top = foreign[path.len() + 1..].split('/').next().unwrap();
        zk.get(&foreign).await.expect("a foreign node stays");
        zk.delete(format!("{path}/{top}")).recursive().await.unwrap();

        let third = root.format(Some(&second), Some(Layout::Hierarchical)).await.unwrap();
        let bk = patient().build(&zk, path).await.unwrap();
        assert_eq!(bk.layout(), Layout::Hierarchical);
        invent_ledgers(&bk, [1, 1 << 40].into_iter()).await;
        bk.admin().disable_autorecovery().await.unwrap();
        root.nuke(Some(&third)).await.unwrap();
        assert_eq!(children(&zk, &format!("{parent}/a")).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_path_that_is_no_cluster_is_left_alone() {
    let (zk, path) = (session().await, ZooKeeper::shared().await.unique_path());
    zk.create(format!("{path}/cookies/jar")).with_parents().await.unwrap();
    let root = Root::new(&zk, &path).unwrap();
    assert_refused!(root.init(Layout::default()).await, AdminError::RootInUse { .. });
    assert!(matches!(root.format(None, None).await, Err(Error::Unformatted { .. })));
    assert!(matches!(root.nuke(None).await, Err(Error::Unformatted { .. })));
    assert_eq!(children(&zk, &path).await, ["cookies"]);
    assert_eq!(children(&zk, &format!("{path}/cookies")).await, ["jar"]);
    assert!(matches!(Root::new(&zk, "/"), Err(Error::InvalidArgument(_))));
}

#[tokio::test]
async fn a_removal_spares_the_cluster_that_another_format_has_made_meanwhile() {
    let cluster = empty_cluster().await;
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let (slow, proxy) = client_behind_proxy(cluster.root()).await;
    let (root, slow) = (bk.admin().root(), slow.admin().root());
    invent_ledgers(&bk, 0..1).await;
    let survey = ledger_requests(&cluster);
    let new_id = Match::request(Op::Multi).path_contains("INSTANCEID");
    for (is_nuke, pause) in [(false, survey.clone()), (false, new_id), (true, survey)] {
        let (old, pause) = (root.instance_id().await.unwrap(), proxy.on(pause).hold());
        let removal = async {
            match is_nuke {
                true => slow.nuke(old.as_deref()).await,
                false => slow.format(old.as_deref(), None).await.map(drop),
            }
        };
        let rival = async {
            pause.fired().await;
            root.format(old.as_deref(), None).await.unwrap();
            invent_ledgers(&bk, 0..1).await;
            pause.release();
        };
        assert_refused!(tokio::join!(removal, rival).0, AdminError::WrongInstance { .. });
        bk.ledger_metadata(0).await.unwrap();
    }
}

#[tokio::test]
async fn a_format_heeds_bookies_that_start_while_it_runs() {
    let cluster = empty_cluster().await;
    let ((bk, proxy), zk) = (client_behind_proxy(cluster.root()).await, session().await);
    let root = bk.admin().root();
    let old = root.instance_id().await.unwrap();
    invent_ledgers(&bk, 0..1).await;
    let format_while = async |pause: Match, node: &str| {
        let pause = proxy.on(pause).hold();
        let start = async {
            pause.fired().await;
            zk.create(node).with_parents().await.unwrap();
            pause.release();
        };
        tokio::join!(root.format(old.as_deref(), None), start).0
    };

    let [registration, cookie] =
        ["available", "cookies"].map(|parent| format!("{}/{parent}/new:1", cluster.root()));
    assert_refused!(
        format_while(ledger_requests(&cluster), &registration).await,
        AdminError::BookiesRunning { .. }
    );
    zk.delete(&registration).await.unwrap();
    format_while(Match::request(Op::Delete), &cookie).await.unwrap();
    zk.get(&cookie).await.expect("a cookie with the new instance id stays");
}

#[tokio::test]
async fn a_clusters_life_survives_lost_replies() {
    let zookeeper = ZooKeeper::shared().await;
    let proxy = zookeeper.proxy();
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    let root = Root::new(&zk, zookeeper.unique_path()).unwrap();
    let lose = || proxy.on(Match::request(Op::Multi).path_contains("INSTANCEID")).lose_reply();

    let init = lose();
    let first = root.init(Layout::default()).await.unwrap();
    let format = lose();
    let second = root.format(Some(&first), None).await.unwrap();
    let nuke = lose();
    root.nuke(Some(&second)).await.unwrap();
    assert!(init.has_fired() && format.has_fired() && nuke.has_fired());
    assert_eq!(zk.exists(root.path()).await.unwrap(), None);
}
