//! An append that was called is written, or the writer fails.

use curator_test::within;
use futures::future::try_join_all;
use ledger_client::{Bytes, EntryId, Error};

use crate::support::{assert_recovers, client, client_with, patient, payload};

#[tokio::test]
async fn appends_whose_futures_are_dropped_are_all_written() {
    let bk = client_with(patient().max_pending_bytes(1000)).await;
    let writer = bk.create_ledger().await.unwrap();
    (0..100).for_each(|entry| drop(writer.append(payload(entry))));
    assert_eq!(within("a force", writer.force()).await.unwrap(), Some(EntryId(99)));
    (100..200).for_each(|entry| drop(writer.append(payload(entry))));
    writer.close().await.unwrap();
    assert_recovers(&bk, writer.id(), 200).await;
}

#[tokio::test]
async fn only_dropped_futures_count_as_backlog_and_too_many_stop_the_writer() {
    let bk = client_with(patient().max_pending_bytes(1).max_backlog_bytes(10_000)).await;
    let writer = bk.create_ledger().await.unwrap();
    let entry = Bytes::from(vec![0; 1000 - 256]);
    try_join_all((0..30).map(|_| writer.append(entry.clone()))).await.unwrap();

    // The writer's task cannot run in between. One entry is sent, and eleven pass the limit.
    (0..30).for_each(|_| drop(writer.append(entry.clone())));
    let refused = writer.append("more").await.unwrap_err();
    assert!(matches!(refused.reason(), Error::Backlog { limit: 10_000 }), "{refused}");
    assert!(!refused.may_have_written());
    assert!(matches!(writer.close().await, Err(Error::Backlog { .. })));
    assert_eq!(writer.metadata().last_entry(), Some(EntryId(41)));
}

#[tokio::test]
async fn a_refusal_that_nobody_has_seen_stops_the_writer() {
    let bk = client().await;
    let writer = bk.create_ledger().await.unwrap();
    let oversized = Bytes::from(vec![0; writer.max_entry_size() + 1]);
    let (begin, refused) = (writer.append(payload(0)), writer.append(oversized.clone()));
    let commit = writer.append("COMMIT");
    assert_eq!(begin.await.unwrap(), EntryId(0));
    assert!(matches!(refused.await, Err(Error::EntryTooLarge { .. })));
    let error = commit.await.unwrap_err();
    assert!(matches!(error.reason(), Error::EntryTooLarge { .. }) && !error.may_have_written());
    assert!(matches!(writer.close().await, Err(Error::EntryTooLarge { .. })));
    assert_recovers(&bk, writer.id(), 1).await;

    let writer = bk.create_ledger().await.unwrap();
    drop(writer.append(oversized));
    assert!(matches!(writer.close().await, Err(Error::EntryTooLarge { .. })));
}

#[tokio::test]
async fn errors_of_calls_that_wrote_nothing_say_so() {
    let bk = client().await;
    assert!(!bk.create_ledger().quorum(99, 2, 2).await.unwrap_err().may_have_written());
    assert!(!bk.open_ledger(u64::MAX).await.unwrap_err().may_have_written());
}
