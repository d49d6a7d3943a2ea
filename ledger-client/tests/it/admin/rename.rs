//! What a checked rename makes sure of. `retirement` renames a real bookie.

use curator_test::Match;
use ledger_client::admin::{Admin, AdminError, Safety};
use ledger_client::curator_framework::CreateMode;
use ledger_client::{BookieId, EntryId, Error, LedgerId, MetadataFormat};

use super::{assert_refused, client_on, id, lock_path};
use crate::support::{Rig, SHORT, append, patient};

/// Has a ledger whose record is text name a stopped bookie in the place of `bookie`.
async fn disguise(admin: &Admin, ledger: LedgerId, bookie: &BookieId) -> BookieId {
    let alias = format!("alias:{ledger}");
    let record = admin.export_metadata(ledger).await.expect("the ledger exists");
    let record = String::from_utf8_lossy(&record).replace(bookie.as_str(), &alias);
    admin
        .restore_metadata(ledger, record.as_bytes(), Safety::Forced)
        .await
        .expect("a sound record");
    alias.parse().expect("a valid id")
}

#[tokio::test]
async fn an_open_ledger_is_not_given_to_a_bookie_that_has_only_its_first_entry() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0, 1, 2]).await;
    let create = bk.create_ledger().quorum(2, 2, 2).metadata_format(MetadataFormat::V2);
    let (admin, writer) = (bk.admin(), create.await.unwrap());
    let (replaced, successor) = (id(&rig.bookie(0)), id(&rig.bookie(2)));
    let _ack = rig.bookie(0).proxy().on(Match::requests()).lose_reply();
    for entry in 0..5 {
        append(&writer, entry..entry + 1).await.unwrap();
    }
    let alias = disguise(&admin, writer.id(), &successor).await;

    assert_refused!(
        admin.rename_bookie(&alias, &replaced, Safety::Checked).await,
        AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::Admin(AdminError::CopyMissing { entry: EntryId(3), .. }))])
    );
    assert_eq!(admin.rename_bookie(&alias, &successor, Safety::Checked).await.unwrap().changed, 1);
    append(&writer, 5..10).await.unwrap();
    writer.close().await.unwrap();
}

#[tokio::test]
async fn a_rename_waits_for_the_replication_lock() {
    let rig = Rig::take().await;
    let bk = client_on(&rig, &[0]).await;
    let create = bk.create_ledger().quorum(1, 1, 1).metadata_format(MetadataFormat::V2);
    let (admin, writer, bookie) = (bk.admin(), create.await.unwrap(), id(&rig.bookie(0)));
    append(&writer, 0..5).await.unwrap();
    let ledger = writer.close().await.unwrap().id();
    let alias = disguise(&admin, ledger, &bookie).await;

    // A bookie holds the lock while it erases a ledger that does not name it.
    let (zk, lock) = (bk.zookeeper(), lock_path(&rig, ledger));
    zk.create(&lock).mode(CreateMode::Ephemeral).with_parents().await.unwrap();
    let hasty = patient().operation_timeout(SHORT / 10).build(zk, rig.root()).await.unwrap();
    assert_refused!(
        hasty.admin().rename_bookie(&alias, &bookie, Safety::Checked).await,
        AdminError::Incomplete(report) if matches!(report.failures[..], [(_, Error::Admin(AdminError::LedgerBusy { .. }))])
    );
    zk.delete(&lock).await.unwrap();
    assert_eq!(admin.rename_bookie(&alias, &bookie, Safety::Checked).await.unwrap().changed, 1);
    assert_eq!(zk.exists(&lock).await.unwrap(), None);
}
