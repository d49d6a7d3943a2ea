//! Queues at the limits of their servers.

use curator_recipes::queues::{FifoQueue, IdQueue, SimpleQueue, envelope};
use curator_recipes::values::{AtomicLong, SharedCount};
use curator_recipes::{Acl, Auth, Bytes, Curator, ErrorKind};
use curator_test::{ZooKeeper, within};
use tokio::sync::OnceCell;

use super::{fifo, take};

/// A namespace on a server that enforces quotas.
struct Tenant(&'static ZooKeeper, String);

impl Tenant {
    async fn new() -> Self {
        static SERVER: OnceCell<ZooKeeper> = OnceCell::const_new();
        let start = async || {
            let builder = ZooKeeper::builder().property("enforceQuota", true);
            // Hard quotas came with 3.7.
            let has_them = ZooKeeper::shared().await.is_at_least([3, 7, 0]).await;
            if has_them { builder } else { builder.version("3.7.2") }.start().await
        };
        let server = SERVER.get_or_init(start).await;
        Self(server, server.unique_path())
    }

    async fn client(&self) -> Curator {
        Curator::builder(self.0.connect_string()).namespace(&self.1).connect().await.unwrap()
    }

    /// Allows `most` nodes at and below `path`.
    async fn limit(&self, path: &str, most: usize) {
        let zk = Curator::builder(self.0.connect_string()).connect().await.unwrap();
        let quota = format!("/zookeeper/quota{}{path}", self.1);
        let limits = format!("count=-1,bytes=-1=;countHardLimit={most};byteHardLimit=-1");
        zk.create(format!("{quota}/zookeeper_limits")).data(limits).with_parents().await.unwrap();
        zk.create(format!("{quota}/zookeeper_stats")).data("count=0,bytes=0").await.unwrap();
    }
}

#[tokio::test]
async fn a_queue_that_has_filled_its_quota_can_be_popped_and_a_take_says_so() {
    let tenant = Tenant::new().await;
    let zk = tenant.client().await;
    zk.ensure_path("/q").await.unwrap();
    tenant.limit("/q", 4).await;
    for item in ["a", "b", "c"] {
        fifo(&zk).put(item).await.unwrap();
    }
    assert_eq!(fifo(&zk).put("d").await.unwrap_err().kind(), ErrorKind::QuotaExceeded);

    let mut consumer = fifo(&zk).consumer();
    let error = within("the take", consumer.take()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
    assert!(error.to_string().contains("room for its claim; make room with `pop`"), "{error}");
    assert_eq!(within("the pop", consumer.pop()).await.unwrap(), "a");
    let held = take(&mut consumer).await;
    // The claim has filled the quota again.
    assert_eq!(within("the pop", fifo(&zk).consumer().pop()).await.unwrap(), "c");
    held.ack().await.unwrap();
    assert!(fifo(&zk).is_empty().await.unwrap());
}

#[tokio::test]
async fn a_new_client_with_no_room_for_receipts_pops_and_sets_values() {
    let tenant = Tenant::new().await;
    let old = tenant.client().await;
    let locked = |zk: &Curator| FifoQueue::new(zk, "/locked").unwrap().lock_path("/locks").unwrap();
    let simple = |zk: &Curator| SimpleQueue::new(zk, "/simple").unwrap();
    locked(&old).put_all(["Java holds this", "a"]).await.unwrap();
    old.create("/locks/queue-0000000000").with_parents().await.unwrap();
    simple(&old).put("b").await.unwrap();
    let several = envelope::encode(&["c", "d", "e"].map(Bytes::from)).unwrap();
    old.create("/q/queue-0000000000").data(several).with_parents().await.unwrap();
    AtomicLong::new(&old, "/visits").unwrap().set(1).await.unwrap();
    SharedCount::start(&old, "/limit", 1).await.unwrap();
    old.close().await;
    tenant.limit("", 1).await;

    let zk = tenant.client().await;
    assert_eq!(zk.create("/new").await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(within("a pop", locked(&zk).consumer().pop()).await.unwrap(), "a");
    assert_eq!(within("a pop", simple(&zk).consumer().pop()).await.unwrap(), "b");
    let mut consumer = fifo(&zk).consumer();
    for item in ["c", "d", "e"] {
        assert_eq!(within("a pop", consumer.pop()).await.unwrap(), item);
    }
    assert!(fifo(&zk).is_empty().await.unwrap());

    let visits = AtomicLong::new(&zk, "/visits").unwrap();
    visits.set(5).await.unwrap();
    assert_eq!(visits.increment().await.unwrap().after, 6);
    let limit = SharedCount::start(&zk, "/limit", 0).await.unwrap();
    limit.set(2).await.unwrap();
    assert!(limit.try_set(&limit.get().unwrap(), 3).await.unwrap());
    assert_eq!(limit.get().unwrap().value, 3);
}

/// The first case would commit a record that the server cannot read back, and the second would
/// leave such a record when the session ends.
#[tokio::test]
async fn neither_a_huge_put_nor_a_hoard_of_claims_keeps_the_server_from_restarting() {
    let server = ZooKeeper::builder().start().await;
    let builder = || Curator::builder(server.connect_string());
    let zk = builder().auth(Auth::digest("billing", "pw")).auth(Auth::digest("deploy", "pw"));
    let zk = zk.acl_provider(Acl::creator_only()).connect().await.unwrap();
    let mail = FifoQueue::new(&zk, "/queues/mail").unwrap();
    mail.put("first").await.unwrap();
    let error = mail.put_all((0..12_000).map(|n| format!("{n:08}"))).await.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::TooLarge { .. }) && !error.may_have_written());
    assert!(error.to_string().contains("put fewer than these 12000 items"), "{error}");
    assert_eq!(mail.len().await.unwrap(), 1);

    // Long names reach the limit with few items.
    let hoarder = builder().connect().await.unwrap();
    let (queue, id) = (IdQueue::new(&hoarder, "/q").unwrap(), "x".repeat(20_000));
    for _ in 0..5 {
        queue.put_all(["item"; 30], &id).await.unwrap();
    }
    let (mut consumer, mut held) = (queue.consumer(), Vec::new());
    let error = loop {
        match consumer.try_take().await {
            Ok(item) => held.push(item.expect("the limit comes before the last item")),
            Err(error) => break error,
        }
    };
    assert!(matches!(error.kind(), ErrorKind::TooLarge { .. }), "{error}");
    assert!(error.to_string().contains("acknowledge or release some"), "{error}");
    assert!(consumer.unusable().is_empty());
    held.pop().unwrap().ack().await.unwrap();
    held.push(take(&mut consumer).await);
    hoarder.close().await;

    server.server(0).restart().await;
    assert_eq!(within("the queue", mail.len()).await.unwrap(), 1);
}
