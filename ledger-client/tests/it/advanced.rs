//! Chosen ledger ids, chosen entry ids, deferred sync and force.

use curator_test::within;
use futures::future::try_join_all;
use ledger_client::{EntryId, Error, LedgerId};

use crate::support::{Rig, SHORT, append, assert_entries, assert_recovers, client, client_with};
use crate::support::{patient, payload};

#[tokio::test]
async fn a_chosen_ledger_id_is_used_once() {
    let bk = client().await;
    for id in [bk.reserve_ledger_id().await.unwrap(), LedgerId(i64::MAX as u64)] {
        let writer = bk.create_ledger().id(id).await.unwrap();
        append(&writer, 0..3).await.unwrap();
        let again = bk.create_ledger().id(id).advanced().await;
        assert!(matches!(again, Err(Error::LedgerExists { ledger }) if ledger == id));
        assert_recovers(&bk, id, 3).await;
    }
    let error = bk.create_ledger().id(1 << 63).await.unwrap_err();
    assert!(error.to_string().contains("too large"), "{error}");
}

#[tokio::test]
async fn entries_given_in_any_order_are_acknowledged_in_order() {
    // With room for one entry, the one that fills a gap must still get through.
    let bk = client_with(patient().max_pending_bytes(1)).await;
    let writer = bk.create_ledger().advanced().await.unwrap();
    let mut later = [4, 2, 3, 1].map(|entry| writer.append(entry, payload(entry)));
    assert!(matches!(writer.append(2, "twice").await, Err(Error::DuplicateEntry { .. })));
    assert!(futures::poll!(&mut later[3]).is_pending());
    drop(writer.append(5, payload(5)));

    assert_eq!(writer.append(0, payload(0)).await.unwrap(), EntryId(0));
    assert_eq!(try_join_all(later).await.unwrap(), [4, 2, 3, 1].map(EntryId));
    assert!(matches!(writer.append(0, "twice").await, Err(Error::DuplicateEntry { .. })));
    assert_eq!(writer.force().await.unwrap(), Some(EntryId(5)));
    assert_recovers(&bk, writer.id(), 6).await;
}

#[tokio::test]
async fn a_gap_ends_at_the_deadline_with_the_name_of_the_missing_entry() {
    // Entry 0 has the same deadline, so the bookies are warmed up first.
    append(&client().await.create_ledger().quorum(4, 4, 4).await.unwrap(), 0..1).await.unwrap();
    let bk = client_with(patient().operation_timeout(4 * SHORT)).await;
    let writer = bk.create_ledger().advanced().await.unwrap();
    writer.append(0, payload(0)).await.unwrap();
    let error = within("the gap is given up", writer.append(2, payload(2))).await.unwrap_err();
    assert!(matches!(error, Error::MissingEntry { entry: EntryId(1), .. }), "{error}");
    assert!(error.to_string().starts_with("entry 1 of ledger"), "{error}");
    assert_recovers(&bk, writer.id(), 1).await;
}

#[tokio::test]
async fn a_close_does_not_wait_for_a_gap() {
    let writer = client().await.create_ledger().advanced().await.unwrap();
    let (first, stranded) = (writer.append(0, "a"), writer.append(2, "c"));
    assert!(matches!(writer.close().await, Err(Error::MissingEntry { entry: EntryId(1), .. })));
    assert_eq!(writer.metadata().last_entry(), Some(first.await.unwrap()));
    assert!(matches!(stranded.await, Err(Error::MissingEntry { entry: EntryId(1), .. })));
}

#[tokio::test]
async fn under_deferred_sync_only_force_and_close_confirm() {
    let bk = client().await;
    let writer = bk.create_ledger().deferred_sync().await.unwrap();
    let reader = bk.open_ledger(writer.id()).await.unwrap();
    append(&writer, 0..50).await.unwrap();
    assert_eq!(writer.last_add_confirmed(), None);
    assert_eq!(reader.read_last_add_confirmed().await.unwrap(), None);

    let unawaited = append(&writer, 50..60);
    assert_eq!(writer.force().await.unwrap(), Some(EntryId(59)));
    unawaited.await.unwrap();
    append(&writer, 60..70).await.unwrap();
    assert_entries(reader.read(..), 0..60).await;

    assert_eq!(writer.close().await.unwrap().last_entry(), Some(EntryId(69)));
    assert_recovers(&bk, writer.id(), 70).await;
}

#[tokio::test]
async fn under_deferred_sync_a_bookie_that_may_have_restarted_stops_the_writer() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().deferred_sync().await.unwrap();
    append(&writer, 0..10).await.unwrap();
    writer.force().await.unwrap();
    append(&writer, 10..20).await.unwrap();
    rig.member(&writer.metadata(), 1).proxy().cut();
    curator_test::eventually("it is cut", async || {
        rig.member(&writer.metadata(), 1).proxy().open() == 0
    })
    .await;

    assert!(matches!(writer.force().await.unwrap_err().reason(), Error::Bookie { .. }));
    assert!(matches!(writer.close().await, Err(Error::Bookie { .. })));
    assert_eq!(writer.metadata().fragments().len(), 1);
    assert_recovers(&bk, writer.id(), 10).await;
}
