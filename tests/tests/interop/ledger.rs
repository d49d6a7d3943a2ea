//! Each client reads, tails, fences and recovers what the other wrote.

use std::collections::BTreeMap;
use std::ops::Range;

use curator_test::{BookKeeper, Layout, PATIENCE, ZooKeeper, within};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use ledger_client::{
    Bytes, DigestType, Entry, LedgerClient, LedgerId, LedgerReader, LedgerWriter, MetadataFormat,
    Result,
};
use tests::JavaPeer;

/// `LedgerPeer.java` has the same password and payloads.
const PASSWORD: &str = "pä\"ss\\\n";
const DIGESTS: [(DigestType, &str); 4] = [
    (DigestType::Crc32, "CRC32"),
    (DigestType::Crc32c, "CRC32C"),
    (DigestType::Hmac, "MAC"),
    (DigestType::Dummy, "DUMMY"),
];

fn payload(entry: u64) -> Bytes {
    format!("<{entry}>").repeat(entry as usize % 7 * 20).into()
}

fn length(count: u64) -> u64 {
    (0..count).map(|entry| payload(entry).len() as u64).sum()
}

async fn append(writer: &LedgerWriter, entries: Range<u64>) -> Result<()> {
    try_join_all(entries.map(|entry| writer.append(payload(entry)))).await.map(drop)
}

async fn assert_entries(entries: impl futures::Stream<Item = Result<Entry>>, expected: Range<u64>) {
    let read = entries.map_ok(|entry| (entry.id().0, entry.into_payload())).try_collect();
    let read: Vec<_> = within("the read ends", read).await.expect("readable");
    assert_eq!(read, expected.map(|entry| (entry, payload(entry))).collect::<Vec<_>>());
}

struct Pair {
    cluster: BookKeeper,
    bk: LedgerClient,
    java: JavaPeer,
    format: MetadataFormat,
    /// The ensemble size, and the write and ack quorum.
    shape: (usize, usize),
}

impl Pair {
    async fn start(layout: Layout, bookies: usize, shape: (usize, usize)) -> Self {
        let cluster = BookKeeper::builder().real_or_embedded().layout(layout).bookies(bookies);
        let (cluster, java) = tokio::join!(
            cluster.start(ZooKeeper::shared().await),
            JavaPeer::start("LedgerPeer", &[])
        );
        let builder = LedgerClient::builder().request_timeout(PATIENCE).operation_timeout(PATIENCE);
        let bk = builder.connect(&cluster.uri()).await.expect("the cluster is up");
        Self { cluster, bk, java, format: MetadataFormat::V3, shape }
    }

    async fn configure(&mut self, format: MetadataFormat, protocol: &str) {
        self.format = format;
        self.java.call(&["connect", &self.cluster.uri(), &self.version(), protocol]).await;
    }

    fn version(&self) -> String {
        format!("{:?}", self.format).replace('V', "")
    }

    async fn ours(&self, digest: DigestType) -> (LedgerWriter, String) {
        let create = self.bk.create_ledger().quorum(self.shape.0, self.shape.1, self.shape.1);
        let create = create.digest(digest).password(PASSWORD).custom_metadata("clé", PASSWORD);
        let writer = create.metadata_format(self.format).await.expect("a new ledger");
        let id = writer.id().to_string();
        (writer, id)
    }

    async fn theirs(&mut self, digest: &str) -> (LedgerReader, String) {
        let (ensemble, quorum) = (self.shape.0.to_string(), self.shape.1.to_string());
        let id = self.java.call(&["create", digest, &ensemble, &quorum]).await;
        let open = self.bk.open_ledger(id.parse::<LedgerId>().expect("an id")).password(PASSWORD);
        (open.await.expect("Java's ledger opens"), id)
    }

    async fn assert_recovers(&self, ledger: LedgerId, count: u64) {
        let open = self.bk.open_ledger(ledger).password(PASSWORD).recover();
        let reader = open.await.expect("the ledger is recovered");
        assert_eq!(reader.metadata().length(), Some(length(count)));
        assert_entries(reader.read(..), 0..count).await;
    }

    async fn assert_java(&mut self, command: &str, ledger: &str, count: u64) {
        assert_eq!(self.java.call(&[command, ledger]).await, format!("{count} {}", length(count)));
    }

    /// Both sides see the same metadata, whoever wrote it last.
    async fn assert_same_metadata(&mut self, ledger: LedgerId, (digest, name): (DigestType, &str)) {
        let metadata = self.bk.ledger_metadata(ledger).await.expect("the ledger exists");
        assert_eq!((metadata.digest(), metadata.format()), (digest, self.format));
        assert_eq!(*metadata.custom_metadata(), BTreeMap::from([("clé".into(), PASSWORD.into())]));
        let fragments = metadata.fragments().iter().map(|fragment| {
            let members: Vec<_> = fragment.ensemble.iter().map(|id| id.as_str()).collect();
            format!("{}=[{}]", fragment.first_entry, members.join(", "))
        });
        let fragments = fragments.collect::<Vec<_>>().join(", ");
        let expected = format!("{name} v{} true {{{fragments}}}", self.version());
        assert_eq!(self.java.call(&["describe", &ledger.to_string()]).await, expected);
    }

    async fn java_follows_us(&mut self, digest: (DigestType, &str)) {
        let (writer, id) = self.ours(digest.0).await;
        append(&writer, 0..10).await.expect("appends");
        self.java.send(&["tail", &id, "25"]);
        append(&writer, 10..25).await.expect("appends");
        // Only the explicit last add confirmed lets Java reach the end.
        self.java.answer().await;
        writer.close().await.expect("a close");
        self.assert_java("read", &id, 25).await;
        self.assert_same_metadata(writer.id(), digest).await;

        let (writer, id) = self.ours(digest.0).await;
        append(&writer, 0..20).await.expect("appends");
        self.assert_java("recover", &id, 20).await;
        assert!(append(&writer, 20..21).await.is_err_and(|error| error.is_fenced()));
        self.assert_recovers(writer.id(), 20).await;
        self.assert_same_metadata(writer.id(), digest).await;
    }

    async fn we_follow_java(&mut self, digest: (DigestType, &str)) {
        let (reader, id) = self.theirs(digest.1).await;
        let mut tail = reader.tail(0);
        self.java.call(&["append", &id, "0", "10"]).await;
        self.java.send(&["append", &id, "10", "25"]);
        assert_entries(tail.by_ref().take(10), 0..10).await;
        self.java.answer().await;
        self.java.call(&["close", &id]).await;
        assert_entries(tail, 10..25).await;
        self.assert_recovers(reader.id(), 25).await;
        self.assert_same_metadata(reader.id(), digest).await;

        let (reader, id) = self.theirs(digest.1).await;
        self.java.call(&["append", &id, "0", "20"]).await;
        self.assert_recovers(reader.id(), 20).await;
        let refusal = self.java.try_call(&["append", &id, "20", "21"]).await.expect_err("a fence");
        assert!(refusal.contains("Fenced"), "{refusal}");
        self.assert_java("read", &id, 20).await;
        self.assert_same_metadata(reader.id(), digest).await;
    }

    async fn exchange_all_digests(&mut self) {
        for format in [MetadataFormat::V2, MetadataFormat::V3] {
            self.configure(format, "v3").await;
            for digest in DIGESTS {
                self.java_follows_us(digest).await;
                self.we_follow_java(digest).await;
            }
        }
    }

    /// Both draw ids from one counter, list the same ledgers and delete each other's.
    async fn share_ids(&mut self) -> [LedgerId; 2] {
        let (ours, id) = self.ours(DigestType::Crc32).await;
        let theirs = self.theirs("CRC32").await.0.id();
        assert!(ours.id() < theirs && theirs < self.bk.reserve_ledger_id().await.expect("an id"));
        ours.close().await.expect("a close");
        assert!(self.agreed_list().await.ends_with(&[ours.id().0, theirs.0]));
        self.java.call(&["delete", &id]).await;
        self.bk.delete_ledger(theirs).await.expect("a delete");
        assert!(self.agreed_list().await.iter().all(|id| *id < ours.id().0));
        [ours.id(), theirs]
    }

    async fn agreed_list(&mut self) -> Vec<u64> {
        let ids =
            self.bk.list_ledgers().map_ok(|id| id.0).try_collect::<Vec<_>>().await.expect("a list");
        assert_eq!(self.java.call(&["list"]).await, format!("{ids:?}"));
        ids
    }

    async fn share_long_ids(&mut self) {
        let long = format!("{}/idgen-long", self.cluster.root());
        self.bk.zookeeper().create(long).await.expect("the long counter is new");
        // Java looks for the long counter once in a client's life.
        self.configure(self.format, "v3").await;
        assert_eq!(self.share_ids().await.map(|id| id.0 >> 32), [1, 1]);
        self.java_follows_us(DIGESTS[0]).await;
        self.we_follow_java(DIGESTS[0]).await;
    }
}

#[tokio::test]
async fn hierarchical_layout_with_striping_and_ensemble_changes() {
    let mut pair = Pair::start(Layout::Hierarchical, 4, (3, 2)).await;
    pair.exchange_all_digests().await;
    pair.share_ids().await;
    pair.share_long_ids().await;

    pair.configure(MetadataFormat::V3, "v2").await;
    pair.we_follow_java(DIGESTS[1]).await;

    // Two ensembles of three out of four bookies share one.
    let ((writer, ours), (reader, theirs)) =
        (pair.ours(DigestType::Crc32).await, pair.theirs("CRC32").await);
    append(&writer, 0..10).await.unwrap();
    pair.java.call(&["append", &theirs, "0", "10"]).await;
    let (first, second) = (writer.metadata(), reader.metadata());
    let shared =
        first.fragments()[0].ensemble.iter().find(|id| second.fragments()[0].ensemble.contains(id));
    let victim = pair.cluster.bookie_with_id(shared.unwrap().as_str());
    victim.kill();
    victim.unregister().await;
    append(&writer, 10..20).await.unwrap();
    pair.java.call(&["append", &theirs, "10", "20"]).await;

    pair.assert_java("recover", &ours, 20).await;
    pair.assert_recovers(reader.id(), 20).await;
    for ledger in [writer.id(), reader.id()] {
        assert!(pair.bk.ledger_metadata(ledger).await.unwrap().fragments().len() > 1);
        pair.assert_same_metadata(ledger, DIGESTS[0]).await;
    }
}

#[tokio::test]
async fn long_hierarchical_layout() {
    let mut pair = Pair::start(Layout::LongHierarchical, 1, (1, 1)).await;
    pair.exchange_all_digests().await;
    pair.share_ids().await;
    pair.share_long_ids().await;
}

#[tokio::test]
async fn flat_layout() {
    let mut pair = Pair::start(Layout::Flat, 1, (1, 1)).await;
    pair.exchange_all_digests().await;
    pair.share_ids().await;
}
