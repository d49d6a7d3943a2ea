//! Finding bookies and choosing among them.

use std::time::Duration;

use curator_test::{BookKeeper, BookieSettings, Match, ZooKeeper, eventually};
use ledger_client::{
    Bookie, BookieId, Error, Exclusion, LedgerClient, PlacementPolicy, Quarantine, Quorum,
    RackAwarePlacement,
};

use crate::support::{ADD, Rig, SHORT, append, assert_recovers, client, client_with, patient, v2};

/// Includes BookKeeper #2382: a bookie keeps its id and changes its address.
#[tokio::test]
async fn a_named_bookie_is_followed_as_it_moves_turns_read_only_and_stops() {
    let zk = ZooKeeper::shared().await;
    let cluster = BookKeeper::builder().bookies(0).start(zk).await;
    let bk = patient().publish_delay(None).connect(&cluster.uri()).await.unwrap();
    let create = || bk.create_ledger().quorum(1, 1, 1);
    assert_eq!(create().await.unwrap_err().to_string(), "not enough bookies: 1 needed, 0 writable");

    let bookie = cluster.add_bookie(BookieSettings::default().id("shelf-1")).await;
    let writer = create().await.unwrap();
    assert_eq!(writer.metadata().fragments()[0].ensemble[0].as_str(), "shelf-1");
    append(&writer, 0..10).await.unwrap();

    // A proxy stands for its old address, which goes silent when the registration changes.
    let old = curator_test::Proxy::start(bookie.address(), curator_test::Framing::LengthPrefixed);
    let mut probe = zk.probe().await;
    let node = format!("{}/available/shelf-1", cluster.root());
    let real = probe.data(&node).await.unwrap().unwrap();
    let varint = |port: u16| [port as u8 | 0x80, (port >> 7) as u8 | 0x80, (port >> 14) as u8];
    let at = real.windows(3).position(|bytes| bytes == varint(bookie.address().port())).unwrap();
    let mut elsewhere = real.clone();
    elsewhere[at..at + 3].copy_from_slice(&varint(old.address().port()));
    bk.zookeeper().set(&node, elsewhere).await.unwrap();
    let moved = patient().request_timeout(SHORT).connect(&cluster.uri()).await.unwrap();
    let second = moved.create_ledger().quorum(1, 1, 1).await.unwrap();
    append(&second, 0..5).await.unwrap();
    assert!(old.count(v2(Match::requests(), ADD)) >= 5);
    old.silence();
    bk.zookeeper().set(&node, real).await.unwrap();
    append(&second, 5..10).await.unwrap();

    bookie.stop().await;
    eventually("its registration is gone", async || bk.bookies().await.unwrap().is_empty()).await;
    let stopped = create().await.unwrap_err().to_string();
    assert_eq!(
        stopped,
        "not enough bookies: 1 needed, 0 writable; left out: shelf-1 (not running)"
    );

    bookie.set_property("forceReadOnlyBookie", true);
    bookie.start().await;
    let Err(Error::NotEnoughBookies(shortage)) = create().await else { panic!("it is read-only") };
    assert_eq!(shortage.left_out, [("shelf-1".parse().unwrap(), Exclusion::ReadOnly)]);
    assert!(bk.bookies().await.unwrap()[0].is_read_only);
    assert_recovers(&bk, writer.id(), 10).await;
}

#[tokio::test]
async fn rack_aware_placement_puts_each_entry_on_two_racks() {
    let far = BookKeeper::shared().await.bookie(0).id().to_owned();
    let racks = |far: String| RackAwarePlacement::new(move |id| (id.as_str() == far).to_string());
    let bk = client_with(patient().placement(racks(far.clone()).require_racks(2))).await;
    for _ in 0..10 {
        let metadata = bk.create_ledger().quorum(2, 2, 2).await.unwrap().metadata();
        assert!(metadata.fragments()[0].ensemble.iter().any(|id| id.as_str() == far));
    }
    let error = bk.create_ledger().quorum(4, 2, 2).await.unwrap_err().to_string();
    assert!(
        error.contains("4 needed, 4 writable") && error.contains("placement policy"),
        "{error}"
    );
    client().await.create_ledger().quorum(4, 2, 2).await.unwrap();
}

/// Takes the bookies that it is offered in the order of their ids.
#[derive(Debug)]
struct InOrder;

impl PlacementPolicy for InOrder {
    fn place(
        &self,
        _: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>> {
        let mut ids: Vec<_> = candidates.iter().map(|bookie| bookie.id.clone()).collect();
        ids.sort_by(|a, b| b.cmp(a));
        ensemble.iter().map(|member| member.clone().or_else(|| ids.pop())).collect()
    }
}

#[tokio::test]
async fn a_failing_bookie_is_quarantined_unless_it_is_needed_or_the_cluster_forbids_it() {
    async fn quarantined(bk: &LedgerClient) -> Vec<BookieId> {
        let bookies = bk.bookies().await.unwrap().into_iter();
        bookies.filter(|bookie| bookie.is_quarantined).map(|bookie| bookie.id).collect()
    }
    let rig = Rig::take().await;
    let hour = Duration::from_secs(3600);
    let quarantine = Quarantine { failures: 1, window: hour, duration: hour };
    let bk = rig.client_with(patient().placement(InOrder).quarantine(quarantine)).await;
    let ensemble = async |size| {
        bk.create_ledger().quorum(size, 1, 1).await.unwrap().metadata().fragments()[0]
            .ensemble
            .clone()
    };
    let all = ensemble(4).await;

    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    let _cut = rig.member(&writer.metadata(), 0).proxy().on(Match::requests()).cut();
    append(&writer, 0..1).await.unwrap();
    assert_eq!(quarantined(&bk).await, all[..1]);
    assert_eq!(ensemble(3).await, all[1..]);
    assert_eq!(ensemble(4).await, all);

    let switch = format!("{}/disableHealthCheck", rig.root());
    bk.zookeeper().create(&switch).await.unwrap();
    assert!(quarantined(&bk).await.is_empty());
    bk.zookeeper().delete(&switch).await.unwrap();
    eventually("it applies again", async || quarantined(&bk).await == all[..1]).await;
}
