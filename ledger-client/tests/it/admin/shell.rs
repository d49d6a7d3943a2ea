//! What we write Java's shell reads, and the reverse.

use std::time::{Duration, SystemTime};

use curator_test::{BookKeeper, ScratchDir};
use ledger_client::admin::{AuditCheck, Cookie, Root, Safety};
use ledger_client::{Layout, LedgerId};

use super::{empty_cluster, session};
use crate::support::{client, patient};

async fn shell(cluster: &BookKeeper, arguments: &[&str]) -> String {
    let output = cluster.shell(arguments).await;
    assert!(output.status.success(), "{arguments:?}: {}", output.text);
    output.text
}

#[tokio::test]
async fn each_side_removes_the_cluster_that_the_other_made() {
    let cluster = empty_cluster().await;
    let root = Root::new(&session().await, cluster.root()).unwrap();
    let ours = root.format(root.instance_id().await.unwrap().as_deref(), None).await.unwrap();
    // The shell goes on only if the id and the layout are what it expects.
    shell(&cluster, &["nukeexistingcluster", "-p", cluster.root(), "-i", &ours]).await;
    let log = shell(&cluster, &["initnewcluster"]).await;
    let theirs = root.instance_id().await.unwrap().unwrap();
    assert!(theirs != ours && log.contains(&theirs), "{log}");
    let zk = session().await;
    let layout = async || zk.get(format!("{}/LAYOUT", cluster.root())).await.unwrap().data;
    let javas = layout().await;
    root.nuke(Some(&theirs)).await.unwrap();
    root.init(Layout::Hierarchical).await.unwrap();
    assert_eq!(layout().await, javas);
}

#[tokio::test]
async fn autorecovery_settings_are_shared() {
    let cluster = empty_cluster().await;
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let admin = bk.admin();
    assert_eq!(admin.lost_bookie_delay().await.unwrap(), None);
    admin.disable_autorecovery().await.unwrap();
    assert!(!admin.is_autorecovery_enabled().await.unwrap());
    shell(&cluster, &["autorecovery", "-e"]).await;
    assert!(admin.is_autorecovery_enabled().await.unwrap());
    shell(&cluster, &["lostbookierecoverydelay", "-s", "77"]).await;
    assert_eq!(admin.lost_bookie_delay().await.unwrap(), Some(Duration::from_secs(77)));

    shell(&cluster, &["forceauditchecks", "-calc", "-ppc", "-rc"]).await;
    for (check, node) in [
        (AuditCheck::AllLedgers, "checkallledgersctime"),
        (AuditCheck::Placement, "placementpolicycheckctime"),
        (AuditCheck::Replicas, "replicascheckctime"),
    ] {
        let path = format!("{}/underreplication/{node}", cluster.root());
        let read = async || {
            let node = bk.zookeeper().get(&path).await.unwrap();
            let millis =
                prost::decode_length_delimiter(node.data.strip_prefix(&[8]).unwrap()).unwrap();
            let age =
                (SystemTime::UNIX_EPOCH + Duration::from_millis(millis as u64)).elapsed().unwrap();
            (node.stat.version, age.as_secs() / 3600)
        };
        let (version, javas_age) = read().await;
        admin.force_audit_check(check).await.unwrap();
        assert_eq!(read().await, (version + 1, javas_age));
    }
}

#[tokio::test]
async fn cookies_and_metadata_pass_through_files_both_ways() {
    let (cluster, dir) = (empty_cluster().await, ScratchDir::new().unwrap());
    let file = dir.path().join("file").display().to_string();
    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let admin = bk.admin();

    let generate =
        ["cookie_generate", "-j", "/j1,/j2", "-l", "/l1,/l2", "-ix", "/x", "-o", &file, "b:1"];
    shell(&cluster, &generate).await;
    let expected = Cookie {
        bookie: "b:1".parse().unwrap(),
        journal_dirs: vec!["/j1".into(), "/j2".into()],
        ledger_dirs: vec!["/l1".into(), "/l2".into()],
        index_dirs: vec!["/x".into()],
        instance_id: admin.root().instance_id().await.unwrap(),
    };
    assert_eq!(Cookie::read(&file).unwrap(), expected);
    admin.create_cookie(&expected, Safety::Checked).await.unwrap();
    let log = shell(&cluster, &["cookie_get", "b:1"]).await;
    assert!(log.contains(std::fs::read_to_string(&file).unwrap().trim()), "{log}");

    let source = client().await;
    let original = source.create_ledger().password("secret").await.unwrap().close().await.unwrap();
    std::fs::write(&file, source.admin().export_metadata(original.id()).await.unwrap()).unwrap();
    shell(&cluster, &["ledgermetadata", "-l", "5", "-restorefromfile", &file]).await;
    std::fs::remove_file(&file).unwrap();
    shell(&cluster, &["ledgermetadata", "-l", "5", "-dumptofile", &file]).await;
    bk.delete_ledger(5).await.unwrap();
    admin
        .restore_metadata(LedgerId(5), &std::fs::read(&file).unwrap(), Safety::Checked)
        .await
        .unwrap();
    let copy = bk.open_ledger(5).password("secret").await.unwrap().metadata();
    assert_eq!((copy.fragments(), copy.state()), (original.fragments(), original.state()));

    // In the text format, the line that names the ledger is a comment.
    let text = source.create_ledger().metadata_format(ledger_client::MetadataFormat::V2);
    let text = text.await.unwrap().close().await.unwrap();
    std::fs::write(&file, source.admin().export_metadata(text.id()).await.unwrap()).unwrap();
    shell(&cluster, &["ledgermetadata", "-l", "6", "-restorefromfile", &file]).await;
    assert_eq!(bk.ledger_metadata(6).await.unwrap().fragments(), text.fragments());
}
