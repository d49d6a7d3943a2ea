//! Fencing and recovery.

use curator_test::{BookKeeper, Match, eventually, within};
use futures::future::{join_all, try_join_all};
use ledger_client::{BookieError, EntryId, Error, LedgerState};

use crate::outages::{IDLE, soon_idle};
use crate::support::{Rig, append, assert_entries, assert_recovers, client, client_behind_proxy};
use crate::support::{V3_READ, client_with, patient, payload, v3};

#[tokio::test]
async fn recovery_keeps_what_was_acknowledged_and_fences_the_writer() {
    let writer = client_with(patient().publish_delay(None)).await.create_ledger().await.unwrap();
    append(&writer, 0..2000).await.unwrap();
    assert_recovers(&client().await, writer.id(), 2000).await;

    assert!(writer.append("late").await.unwrap_err().is_fenced());
    let error = writer.append("later").await.unwrap_err();
    assert!(matches!(error, Error::WriterStopped { .. }) && error.is_fenced());
    assert!(writer.ready().await.unwrap_err().is_fenced());
    assert!(writer.close().await.unwrap_err().is_fenced());
}

/// BOOKKEEPER-135.
#[tokio::test]
async fn a_wrong_password_fences_nothing() {
    let bk = client().await;
    let writer = bk.create_ledger().password("right").await.unwrap();
    append(&writer, 0..5).await.unwrap();
    for open in
        [bk.open_ledger(writer.id()), bk.open_ledger(writer.id()).password("wrong").recover()]
    {
        assert!(matches!(open.await, Err(Error::WrongPassword { .. })));
    }
    append(&writer, 5..10).await.unwrap();
    assert_eq!(writer.close().await.unwrap().last_entry(), Some(EntryId(9)));
}

/// BOOKKEEPER-795.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn several_recoverers_agree_while_appends_are_in_flight() {
    let bk = client_with(patient().max_pending_bytes(20_000)).await;
    let (writer, other) = (bk.create_ledger().quorum(3, 3, 2).await.unwrap(), client().await);
    let mut appends = (0..20_000).map(|entry| writer.append(payload(entry))).collect::<Vec<_>>();
    (&mut appends[20]).await.unwrap();
    appends.drain(..=20);
    let recoveries =
        [&bk, &other, &other].map(|bk| bk.open_ledger(writer.id()).recover().into_future());
    let readers = within("all recover", try_join_all(recoveries)).await.unwrap();
    let results = within("every append ends", join_all(appends)).await;

    let acknowledged = 21 + results.iter().take_while(|result| result.is_ok()).count();
    assert!(
        results[acknowledged - 21..]
            .iter()
            .all(|result| result.as_ref().is_err_and(Error::is_fenced))
    );
    let count = readers[0].last_add_confirmed().unwrap().0 + 1;
    assert!(count >= acknowledged as u64);
    assert!(readers.iter().all(|reader| reader.metadata() == readers[0].metadata()));
    assert_recovers(&bk, writer.id(), count).await;
}

#[tokio::test]
async fn a_recovery_that_died_is_finished_by_the_next() {
    let bk = client_with(patient().publish_delay(None)).await;
    let writer = bk.create_ledger().await.unwrap();
    append(&writer, 0..40).await.unwrap();
    let (doomed, proxy) = client_behind_proxy(BookKeeper::shared().await.root()).await;
    let stores = Match::requests().when(|it| it.body.windows(14).any(|at| at == b"BookieMetadata"));
    let closing = proxy.on(stores).skip(1).discard();
    tokio::select! {
        outcome = doomed.open_ledger(writer.id()).recover().into_future() => panic!("{outcome:?}"),
        _ = closing.fired() => proxy.sever(),
    }
    assert_eq!(bk.ledger_metadata(writer.id()).await.unwrap().state(), LedgerState::InRecovery);
    assert!(writer.close().await.unwrap_err().is_fenced());
    assert_recovers(&bk, writer.id(), 40).await;
}

/// BOOKKEEPER-152, BOOKKEEPER-150 and BookKeeper commit f373cb5976.
#[tokio::test]
async fn recovery_with_bookies_down_succeeds_only_with_coverage_and_a_spare() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().publish_delay(None)).await;
    let writer = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
    append(&writer, 0..30).await.unwrap();
    let recover = || bk.open_ledger(writer.id()).recover();

    rig.bookies().iter().for_each(|bookie| bookie.proxy().sever());
    assert!(matches!(recover().await, Err(Error::TooFewAnswers { .. })));
    rig.member(&writer.metadata(), 1).proxy().heal();
    let error = recover().await.unwrap_err();
    assert!(matches!(error, Error::NotEnoughBookies(_)), "{error}");
    let stored = bk.ledger_metadata(writer.id()).await.unwrap();
    assert_eq!(
        (stored.state(), stored.fragments()),
        (LedgerState::InRecovery, writer.metadata().fragments())
    );

    let dead = rig.member(&writer.metadata(), 0);
    rig.bookies()
        .iter()
        .filter(|bookie| bookie.id() != dead.id())
        .for_each(|bookie| bookie.proxy().heal());
    assert_recovers(&bk, writer.id(), 30).await;
    rig.member(&writer.metadata(), 1).proxy().sever();
    assert_entries(recover().await.unwrap().read(..), 0..30).await;
}

/// BOOKKEEPER-365.
#[tokio::test]
async fn recovery_does_not_wait_for_a_paused_bookie() {
    let rig = Rig::take().await;
    let never = std::time::Duration::from_secs(3600);
    let bk = rig.client_with(patient().publish_delay(None).request_timeout(never)).await;
    let writer = bk.create_ledger().quorum(3, 3, 2).await.unwrap();
    append(&writer, 0..100).await.unwrap();
    rig.member(&writer.metadata(), 0).pause();
    assert_recovers(&bk, writer.id(), 100).await;
}

/// A bookie skips the fence in its journal if the journal has no entry of that ledger.
#[tokio::test]
async fn the_old_writer_is_refused_after_a_crash_has_cost_the_bookie_its_fence() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    assert_recovers(&bk, writer.id(), 0).await;
    let bookie = rig.member(&writer.metadata(), 0);
    bookie.restart().await;
    // With another ledger's entry through, the append does not fail on the old connection.
    let other = bk.create_ledger().quorum(4, 4, 4).await.unwrap();
    append(&other, 0..1).await.unwrap();
    let error = writer.append("from the dead").await.unwrap_err();
    assert!(error.is_fenced(), "{error}");
}

/// A bookie that cannot read the ledger says that it has no last add confirmed.
#[tokio::test]
async fn an_open_ledger_counts_as_empty_only_if_a_read_finds_it_so() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    let (reader, bookie) = (writer.reader(), rig.member(&writer.metadata(), 0));
    assert_eq!(reader.read_last_add_confirmed().await.unwrap(), None);
    let _unreadable = bookie.proxy().on(v3(Match::requests(), V3_READ)).always().cut();
    assert!(matches!(reader.read_last_add_confirmed().await, Err(Error::TooFewAnswers { .. })));
}

/// BookKeeper #207.
#[tokio::test]
async fn a_ledger_that_names_a_bookie_twice_is_recovered_whole() {
    let bk = client().await;
    let writer = bk.create_ledger().quorum(3, 3, 3).await.unwrap();
    append(&writer, 0..20).await.unwrap();
    let (id, ensemble) = (writer.id().0, writer.metadata().fragments()[0].ensemble.clone());
    let (root, digits) = (BookKeeper::shared().await.root(), format!("{id:010}"));
    let path = format!("{root}/{}/{}/L{}", &digits[..2], &digits[2..6], &digits[6..]);
    let mut record = bk.zookeeper().get(&path).await.unwrap().data.to_vec();
    let (twin, lost) = (ensemble[0].as_str().as_bytes(), ensemble[1].as_str().as_bytes());
    let at = record.windows(lost.len()).position(|bytes| bytes == lost).unwrap();
    record[at..at + lost.len()].copy_from_slice(twin);
    bk.zookeeper().set(&path, record).await.unwrap();

    assert_recovers(&bk, writer.id(), 20).await;
    let closed = bk.ledger_metadata(writer.id()).await.unwrap();
    assert_eq!(closed.fragments()[0].ensemble[1], ensemble[0]);
}

/// BookKeeper #4462 and #4657.
#[tokio::test]
async fn the_old_writer_is_refused_after_its_ledger_is_fenced_deleted_and_collected() {
    let rig = Rig::take().await;
    let bk = rig.client_with(soon_idle().publish_delay(None)).await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..3).await.unwrap();
    let idle = tokio::time::sleep(IDLE);
    let reader = bk.open_ledger(writer.id()).recover().await.unwrap();
    bk.delete_ledger(writer.id()).await.unwrap();

    // A bookie collects ledgers one by one, in the order of their ids, and does not hold off requests
    // for the one that it is collecting. So this one is left alone until any later one is gone.
    let mut later = Vec::new();
    for _ in 0..3 {
        let writer = bk.create_ledger().quorum(4, 4, 4).await.unwrap();
        append(&writer, 0..1).await.unwrap();
        writer.close().await.unwrap();
        bk.delete_ledger(writer.id()).await.unwrap();
        later.push(writer.reader());
    }
    eventually("every bookie forgets a later ledger", async || {
        let reads = join_all(later.iter().map(|reader| reader.read_entry(0))).await;
        reads.iter().any(Result::is_err)
    })
    .await;
    assert!(reader.read_entry(0).await.is_err());
    idle.await;
    let error = writer.append("from the dead").await.unwrap_err();
    // Bookies before 4.16.7 and 4.17.2 take the entry, and only the metadata tells.
    assert!(matches!(error.reason(), Error::Fenced { .. } | Error::NoSuchLedger { .. }), "{error}");
}

#[tokio::test]
async fn an_entry_that_no_replica_serves_is_reported_with_each_reason() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
    append(&writer, 0..1).await.unwrap();
    let closed = writer.close().await.unwrap();
    rig.member(&closed, 0).proxy().sever();
    let _rule = rig
        .member(&closed, 1)
        .proxy()
        .on(Match::replies())
        .always()
        .rewrite(crate::faults::corrupt);
    let Err(Error::Unreadable { failures, .. }) = writer.reader().read_entry(0).await else {
        panic!("a corrupt entry was accepted");
    };
    assert_eq!(failures.len(), 2);
    assert!(failures.contains(&(closed.fragments()[0].ensemble[1].clone(), BookieError::Corrupt)));
}
