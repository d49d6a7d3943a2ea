//! Layouts, ids and lost ZooKeeper replies. These need a bookie's registration but no bookie.

use curator_test::{BookKeeper, Layout, Match, Op, Probe, Proxy, ZooKeeper, eventually};
use futures::TryStreamExt;
use ledger_client::{Error, LedgerClient, LedgerId, LedgerWriter, MetadataFormat, Result};

use crate::support::client_behind_proxy;

struct Root {
    cluster: BookKeeper,
    bk: LedgerClient,
    proxy: Proxy,
    probe: Probe,
}

impl Root {
    async fn new(layout: Layout) -> Self {
        let zk = ZooKeeper::shared().await;
        let cluster = BookKeeper::builder().bookies(0).layout(layout).start(zk).await;
        let mut probe = zk.probe().await;
        probe.create(&format!("{}/available/nowhere", cluster.root()), b"").await.expect("a root");
        let (bk, proxy) = client_behind_proxy(cluster.root()).await;
        Self { cluster, bk, proxy, probe }
    }

    async fn create(&self, id: impl Into<Option<u64>>) -> Result<LedgerWriter> {
        let create = self.bk.create_ledger().quorum(1, 1, 1);
        id.into().into_iter().fold(create, |create, id| create.id(id)).await
    }

    async fn list(&self) -> Vec<u64> {
        self.bk.list_ledgers().map_ok(|id| id.0).try_collect().await.expect("a listing")
    }

    async fn children(&mut self, path: &str) -> Vec<String> {
        self.probe.children(&format!("{}{path}", self.cluster.root())).await.expect("a node")
    }
}

#[tokio::test]
async fn every_layout_lists_in_order_and_prunes_after_deleting() {
    for layout in Layout::ALL {
        let mut root = Root::new(layout).await;
        assert_eq!(format!("{:?}", root.bk.layout()), format!("{layout:?}"));
        root.bk.reserve_ledger_id().await.unwrap();
        let mut before = root.children("").await;
        before.retain(|name| !name.starts_with("ID-"));
        let mut ids = vec![5, 9_999, 10_000, 123_456_789, (1 << 31) - 2];
        let long = [(1 << 31) - 1, 1 << 40, i64::MAX as u64];
        if layout == Layout::Flat {
            assert!(matches!(root.create(long[0]).await, Err(Error::InvalidArgument(_))));
        } else {
            ids.extend(long);
        }
        for &id in ids.iter().rev() {
            root.create(id).await.unwrap().close().await.unwrap();
        }
        assert_eq!(root.list().await, ids);
        for id in ids {
            root.bk.delete_ledger(id).await.unwrap();
        }
        assert_eq!(root.children("").await, before);
    }
}

#[tokio::test]
async fn generated_ids_step_over_chosen_ones_and_leave_no_node() {
    let mut root = Root::new(Layout::Hierarchical).await;
    for id in 0..6 {
        root.create(id).await.unwrap();
    }
    assert!(root.create(None).await.unwrap().id() >= LedgerId(6));
    eventually("the counter is empty", async || root.children("/idgen").await.is_empty()).await;
}

#[tokio::test]
async fn a_draw_whose_reply_is_lost_or_not_awaited_leaves_no_node() {
    for (layout, counter) in [(Layout::Flat, ""), (Layout::Hierarchical, "/idgen")] {
        let mut root = Root::new(layout).await;
        root.bk.reserve_ledger_id().await.unwrap();
        let rivals = "ID-0000009999";
        root.probe
            .create(&format!("{}{counter}/{rivals}", root.cluster.root()), b"")
            .await
            .unwrap();
        let assert_tidy = async |root: &mut Root| {
            eventually("only the rival's node is left", async || {
                let names = root.children(counter).await;
                names.iter().filter(|name| name.contains("ID-")).eq([rivals])
            })
            .await;
        };

        let lost = root.proxy.on(Match::request(Op::Create).path_contains("ID-")).lose_reply();
        root.bk.reserve_ledger_id().await.unwrap();
        assert!(lost.has_fired());
        assert_tidy(&mut root).await;

        let held = root.proxy.on(Match::reply(Op::Create).path_contains("ID-")).hold();
        tokio::select! {
            drawn = root.bk.reserve_ledger_id() => panic!("{drawn:?} without a reply"),
            _ = held.fired() => {}
        }
        held.release();
        assert_tidy(&mut root).await;
    }
}

#[tokio::test]
async fn long_ids_take_over_when_the_short_counter_overflows() {
    let mut root = Root::new(Layout::Hierarchical).await;
    let overflow = |root: &Root, counter: &str| {
        let created =
            Match::reply(Op::Create).path_contains(counter).when(|frame| frame.error == Some(0));
        root.proxy.on(created.path_contains("ID-")).rewrite(|reply| {
            let at = reply.windows(3).rposition(|bytes| bytes == b"ID-").unwrap() + 3;
            reply[at..at + 10].copy_from_slice(b"2147483647");
        })
    };
    let _short = overflow(&root, "/idgen/");
    assert_eq!(root.create(None).await.unwrap().id(), LedgerId(1 << 32));
    assert_eq!(root.bk.reserve_ledger_id().await.unwrap().0 >> 32, 1);
    let _first_long = overflow(&root, "/HOB-0000000001/");
    assert_eq!(root.create(None).await.unwrap().id(), LedgerId(2 << 32));
    assert_eq!(root.children("/idgen-long").await.len(), 2);
    assert_eq!(root.list().await, [1 << 32, 2 << 32]);
}

/// BookKeeper #1967.
#[tokio::test]
async fn a_lost_reply_to_a_create_a_close_or_a_delete_is_still_a_success() {
    for (layout, format) in
        [(Layout::Hierarchical, MetadataFormat::V3), (Layout::Flat, MetadataFormat::V2)]
    {
        let root = Root::new(layout).await;
        let keeps_the_parents = root.create(9000).await.unwrap();
        root.bk.reserve_ledger_id().await.unwrap();
        let lose =
            |op, path: &str| root.proxy.on(Match::request(op).path_contains(path)).lose_reply();
        let rules = [
            lose(Op::Create, "ID-"),
            lose(Op::Multi, "/L"),
            lose(Op::SetData, "/L"),
            lose(Op::Delete, "/L"),
        ];

        let id = root.bk.reserve_ledger_id().await.unwrap();
        let writer =
            root.bk.create_ledger().quorum(1, 1, 1).id(id).metadata_format(format).await.unwrap();
        assert!(writer.close().await.unwrap().is_closed());
        assert_eq!(root.list().await, [id.0, 9000]);
        root.bk.delete_ledger(id).await.unwrap();
        assert_eq!(root.list().await, [keeps_the_parents.id().0]);
        assert!(rules.iter().all(|rule| rule.has_fired()));
    }
}

#[tokio::test]
async fn a_lost_refusal_does_not_make_a_rivals_ledger_ours() {
    let root = Root::new(Layout::Hierarchical).await;
    let _rival = root.create(7).await.unwrap();
    let lost = root.proxy.on(Match::request(Op::Multi).path_contains("/L0007")).lose_reply();
    assert!(matches!(root.create(7).await, Err(Error::LedgerExists { .. })));
    assert!(lost.has_fired());
}

#[tokio::test]
async fn a_late_copy_of_a_create_does_not_bring_a_deleted_ledger_back() {
    let root = Root::new(Layout::Hierarchical).await;
    let _keeps_the_folder = root.create(9000).await.unwrap();
    let kept = root.proxy.on(Match::request(Op::Multi).path_contains("/L0007")).cut();
    root.create(7).await.unwrap().close().await.unwrap();
    root.bk.delete_ledger(7).await.unwrap();

    // The server now gets the copy that was cut off, in the place of another request.
    let late = kept.fired().await.body;
    let replay = move |request: &mut Vec<u8>| _ = request.splice(4.., late[4..].iter().copied());
    let replayed =
        root.proxy.on(Match::request(Op::Multi).path_contains("/unused")).rewrite(replay);
    let refused = root.bk.zookeeper().transaction().delete("/unused").commit().await;
    assert!(replayed.has_fired() && refused.is_err());
    assert_eq!(root.list().await, [9000]);
}

#[tokio::test]
async fn a_create_outlasts_the_session_in_which_its_id_was_drawn() {
    let mut root = Root::new(Layout::Hierarchical).await;
    let held = root.proxy.on(Match::request(Op::Multi).path_contains("/L0")).hold();
    let create = root.bk.create_ledger().quorum(1, 1, 1).into_future();
    let expire = async {
        let drawn = held.fired().await.paths.iter().find(|path| path.contains("ID-")).cloned();
        root.probe.delete(&drawn.unwrap()).await.unwrap();
        held.release();
    };
    let (created, ()) = tokio::join!(create, expire);
    assert_eq!(root.list().await, [created.unwrap().id().0]);
}

#[tokio::test]
async fn handles_of_a_deleted_ledger_leave_its_namesake_alone() {
    let root = Root::new(Layout::Hierarchical).await;
    let old = root.create(7).await.unwrap();
    root.bk.delete_ledger(7).await.unwrap();
    let new = root.create(7).await.unwrap();
    let confirmed = old.reader().read_last_add_confirmed().await;
    assert!(matches!(confirmed, Err(Error::NoSuchLedger { .. })));
    assert!(matches!(old.close().await, Err(Error::NoSuchLedger { .. })));
    assert_eq!(root.bk.ledger_metadata(7).await.unwrap(), new.metadata());
}

#[tokio::test]
async fn a_client_closes_its_own_session_and_no_other() {
    let root = Root::new(Layout::Hierarchical).await;
    let own = LedgerClient::connect(&root.cluster.uri()).await.unwrap();
    own.close().await;
    assert!(matches!(own.reserve_ledger_id().await, Err(Error::ZooKeeper(_))));
    root.bk.close().await;
    root.bk.zookeeper().exists(root.cluster.root()).await.unwrap();
}

#[tokio::test]
async fn mistakes_are_named_at_once() {
    let mut root = Root::new(Layout::Flat).await;
    let message = |error: Error| error.to_string();
    let hosts = ZooKeeper::shared().await.connect_string();

    let unformatted = LedgerClient::connect(&format!("zk://{hosts}/typo")).await.unwrap_err();
    assert!(message(unformatted).starts_with("/typo is not a formatted BookKeeper root"));
    let uri = format!("zk+hierarchical://{hosts}{}", root.cluster.root());
    assert!(message(LedgerClient::connect(&uri).await.unwrap_err()).contains("formatted as Flat"));
    let no_frames = LedgerClient::builder().max_frame_size(10).connect(&root.cluster.uri()).await;
    assert!(message(no_frames.unwrap_err()).contains("max_frame_size"));

    let impossible = root.bk.create_ledger().quorum(2, 3, 2).await.unwrap_err();
    assert!(message(impossible).contains("ensemble 2, write quorum 3"));
    let absurd = root.bk.create_ledger().quorum(usize::MAX, 1, 1).await;
    assert!(matches!(absurd, Err(Error::NotEnoughBookies(_))));
    assert!(root.list().await.is_empty());

    root.probe.create(&format!("{}/L0000000003", root.cluster.root()), b"junk").await.unwrap();
    let junk = message(root.bk.open_ledger(3).await.unwrap_err());
    assert!(junk.contains("L0000000003") && junk.contains("not ledger metadata"), "{junk}");
}
