//! Clusters as people run them: under Pulsar, and with limits other than the stock ones.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::collections::BTreeSet;

use curator_test::{BookKeeper, BookieSettings, ZooKeeper, eventually};
use futures::TryStreamExt;
use ledger_client::{Curator, LedgerClient, LedgerId};
use serde_json::json;

use crate::support::Ctl;

const PULSAR_FRAME: usize = 5_253_120;

/// A root that Pulsar's driver has formatted, for bookies that run that driver, and its URI.
async fn pulsar(zookeeper: &ZooKeeper, zk: &Curator, chroot: &str) -> (BookKeeper, String) {
    let uri = format!("metadata-store:zk:{}{chroot}", zookeeper.connect_string());
    let package = "org.apache.pulsar.metadata.bookkeeper";
    let cluster = BookKeeper::builder()
        .bookies(0)
        .root(format!("{chroot}/ledgers"))
        // The driver does not link with 4.18.
        .version("4.17.2")
        .artifact("org.apache.pulsar:pulsar-metadata:4.0.6")
        .jvm_flag(format!(
            "-Dbookkeeper.metadata.bookie.drivers={package}.PulsarMetadataBookieDriver"
        ))
        .jvm_flag(format!(
            "-Dbookkeeper.metadata.client.drivers={package}.PulsarMetadataClientDriver"
        ))
        .property("metadataServiceUri", &uri)
        .property("nettyMaxFrameSizeBytes", PULSAR_FRAME)
        .start(zookeeper)
        .await;
    zk.delete(cluster.root()).recursive().await.unwrap();
    let formatted = cluster.shell(&["metaformat", "-n", "-f"]).await;
    assert!(formatted.status.success(), "{}", formatted.text);
    assert!(zk.exists(format!("{chroot}/ledgers/LAYOUT")).await.unwrap().is_none());
    (cluster, uri)
}

async fn members(bk: &LedgerClient, ledger: LedgerId) -> BTreeSet<String> {
    let metadata = bk.ledger_metadata(ledger).await.unwrap();
    metadata.fragments()[0].ensemble.iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn bookies_on_pulsars_driver_are_used_repaired_and_removed() {
    let zookeeper = ZooKeeper::shared().await;
    let zk = Curator::builder(zookeeper.connect_string()).connect().await.unwrap();
    let chroot = zookeeper.unique_path();
    let (cluster, uri) = pulsar(zookeeper, &zk, &chroot).await;
    let (auditor, first, second) = tokio::join!(
        cluster.add_bookie(BookieSettings::default().auto_recovery()),
        cluster.add_bookie(BookieSettings::default()),
        cluster.add_bookie(BookieSettings::default()),
    );
    // As it stands in bookkeeper.conf.
    let line = format!("metadataServiceUri={}", uri.replace(':', "\\:"));
    let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", &line);
    let is_elected = async || ctl.run(&["cluster", "auditor"]).await.text().trim() == auditor.id();
    eventually("Pulsar's auditor is seen", is_elected).await;
    ctl.ok(&["doctor"]).await;
    ctl.ok(&["cluster", "autorecovery", "disable"]).await;

    // The map comes after the client has started.
    let bk = LedgerClient::builder().max_frame_size(PULSAR_FRAME).connect(&uri).await.unwrap();
    let racks = json!({ "default": {
        auditor.id(): { "rack": "/a" }, first.id(): { "rack": "b" }, second.id(): { "rack": "/b" },
    }});
    zk.create(format!("{chroot}/bookies")).data(racks.to_string()).await.unwrap();
    let info = ctl.run(&["--json", "bookie", "info", first.id()]).await.ok().json();
    assert_eq!(info[0]["rack"], "/b");
    // At random, a third of these would lie on one rack.
    let are_spread = async || {
        let mut are_spread = true;
        for _ in 0..25 {
            let writer = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
            are_spread &= members(&bk, writer.id()).await.contains(auditor.id());
            bk.delete_ledger(writer.close().await.unwrap().id()).await.unwrap();
        }
        are_spread
    };
    eventually("every ledger lies on both racks", are_spread).await;

    // Stock Pulsar allows this entry. The commands get no option for it.
    let payload = vec![b'x'; (5 << 20) + 4096];
    let writer = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
    writer.append(payload.clone()).await.unwrap();
    let (ledger, id) = (writer.id(), writer.id().to_string());
    let used = members(&bk, ledger).await.contains(first.id());
    let (leaving, spare) = if used { (&first, &second) } else { (&second, &first) };
    // The ledger is open, so it is recovered first.
    ctl.ok(&["--yes", "bookie", "recover", leaving.id()]).await;
    assert_eq!(spare.entries(ledger.0).await, [0]);
    let read = ctl.run(&["ledger", "read", &id]).await.ok();
    assert!(read.stdout.strip_suffix(b"\n") == Some(&payload[..]));

    // Pulsar's own client finds the ledger where we have put it.
    let listed = cluster.shell(&["ledgermetadata", "-ledgerid", &id]).await.text;
    assert!(listed.contains("CLOSED") && listed.contains(spare.id()), "{listed}");

    tokio::join!(auditor.stop(), first.stop(), second.stop());
    ctl.ok(&["--yes", "cluster", "format"]).await;
    assert_eq!(bk.list_ledgers().try_collect::<Vec<_>>().await.unwrap(), []);
    ctl.ok(&["--yes", "cluster", "nuke"]).await;
    assert_eq!(zk.children(&chroot).await.unwrap().names, ["bookies"]);
}

#[tokio::test]
async fn a_root_that_has_lost_its_layout_is_not_taken_for_pulsars() {
    let zookeeper = ZooKeeper::embedded();
    for layout in curator_test::Layout::ALL {
        let builder = BookKeeper::builder().embedded().bookies(1).layout(layout);
        let cluster = builder.start(&zookeeper).await;
        let uri = format!("zk://{}{}", zookeeper.connect_string(), cluster.root());
        let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", uri);
        let id = ctl.feed(&["ledger", "write", "--quorum", "1,1,1"], "a\n").await.ok().text();
        zookeeper.probe().await.delete(&format!("{}/LAYOUT", cluster.root())).await.unwrap();
        let listed = ctl.run(&["ledger", "list"]).await;
        match layout {
            curator_test::Layout::Hierarchical => assert_eq!(listed.ok().text(), id),
            _ => drop(listed.fails(1, "another layout")),
        }
    }
}

#[tokio::test]
async fn an_option_raises_the_frame_limit_and_the_errors_name_it() {
    let zookeeper = ZooKeeper::embedded();
    let builder = BookKeeper::builder().embedded().bookies(1);
    let cluster = builder.property("nettyMaxFrameSizeBytes", 8 << 20).start(&zookeeper).await;
    let stock = Ctl::bare().env("CURATOR_LEDGER_URI", cluster.uri());
    let raised = stock.env("CURATOR_MAX_FRAME_SIZE", "8M");
    let line = format!("{}\n", "x".repeat(6 << 20));
    let write = ["ledger", "write", "--quorum", "1,1,1"];

    stock.feed(&write, line.clone()).await.fails(1, "--max-frame-size");
    let id = raised.feed(&write, line.clone()).await.ok().text();
    stock.run(&["ledger", "read", id.trim()]).await.fails(1, "--max-frame-size");
    assert!(raised.ok(&["ledger", "read", id.trim()]).await == line);
}

#[tokio::test]
async fn options_raise_the_limits_of_zookeeper_and_the_errors_name_them() {
    let zookeeper = ZooKeeper::builder().jvm_flag("-Djute.maxbuffer=0x400000").start().await;
    let ctl = Ctl::bare().env("CURATOR_CONNECT", zookeeper.connect_string());
    let data = vec![b'x'; 2 << 20];

    // The second is too large only with the rest of its request.
    for len in [data.len(), 0xf_ffff] {
        ctl.feed(&["create", "/big", "-"], &data[..len]).await.fails(1, "--max-request-bytes");
    }
    ctl.feed(&["--max-request-bytes", "0x400000", "create", "/big", "-"], data.clone()).await.ok();
    assert!(ctl.run(&["get", "/big"]).await.ok().stdout == data);
    ctl.run(&["--max-reply-bytes", "1MiB", "get", "/big"]).await.fails(1, "--max-reply-bytes");
}
