//! Cursors, and the retention that respects them.

use curator_test::{Match, Op};
use ledger_client::Error;
use ledger_client::log::{Bookmark, Log, LogError, Position, Retention};

use super::{Site, append, assert_next, assert_records, collect, fill};
use crate::support::client_behind_proxy;

/// The bookmark at `position`.
async fn at(log: &Log, position: u64) -> Bookmark {
    collect(log.read(Position(position - 1)..Position(position))).await.unwrap()[0].bookmark()
}

#[tokio::test]
async fn a_cursor_lasts_has_one_consumer_and_tells_its_lag() {
    let site = Site::new().await;
    assert!(matches!(site.log.cursor("billing").await, Err(Error::NoSuchLog { .. })));
    let writer = fill(&site.log, 2).await;
    let mut first = site.log.cursor("billing").await.unwrap();
    let mut tail = first.tail();
    append(&writer, 20..25).await;
    assert_next(&mut tail, 0..25).await;
    first.commit(at(&site.log, 12).await).await.unwrap();
    first.commit(at(&site.log, 5).await).await.unwrap();
    assert_eq!((first.position(), first.lag().await.unwrap()), (Position(12), 13));

    let mut second = site.log.cursor("billing").await.unwrap();
    let error = first.commit(at(&site.log, 20).await).await.unwrap_err();
    assert!(
        matches!(error, Error::Log(LogError::CursorLost { .. })) && error.is_fenced(),
        "{error}"
    );
    assert_records(second.read(), 12..25).await;
    assert!(matches!(second.seek(Position(26)).await, Err(Error::Log(LogError::PastEnd { .. }))));
    second.seek(Position(3)).await.unwrap();

    site.log.cursor("any/text, \"even\" this").await.unwrap();
    assert!(matches!(site.log.cursor("").await, Err(Error::InvalidArgument(_))));
    let cursors = site.log.cursors().await.unwrap();
    let cursors: Vec<_> = cursors.iter().map(|it| (&*it.name, it.position.0, it.lag)).collect();
    assert_eq!(cursors, [("any/text, \"even\" this", 0, 25), ("billing", 3, 22)]);

    // A consumer of a deleted cursor cannot move a new one of that name.
    assert!(site.log.delete_cursor("billing").await.unwrap());
    assert!(!site.log.delete_cursor("billing").await.unwrap());
    assert_eq!(site.log.cursor("billing").await.unwrap().position(), Position(0));
    assert!(second.commit(at(&site.log, 20).await).await.unwrap_err().is_fenced());
    site.log.delete().await.unwrap();
    site.assert_gone().await;
}

#[tokio::test]
async fn a_commit_survives_a_lost_reply_and_a_late_one_changes_nothing() {
    let site = Site::new().await;
    let _writer = fill(&site.log, 1).await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let writes = Match::request(Op::Multi).path_contains("cursor-");
    let lost = proxy.on(writes.clone()).lose_reply();
    let mut cursor = site.through(&far).cursor("consumer").await.unwrap();
    let lost_again = proxy.on(writes.clone()).lose_reply();
    cursor.commit(at(&site.log, 2).await).await.unwrap();
    assert!(lost.has_fired() && lost_again.has_fired());

    let held = proxy.on(Match::reply(Op::Multi).path_contains("cursor-")).hold();
    let six = at(&site.log, 6).await;
    tokio::select! {
        committed = cursor.commit(six) => panic!("{committed:?} without a reply"),
        _ = held.fired() => held.release(),
    }
    cursor.commit(at(&site.log, 4).await).await.unwrap();
    assert_eq!(cursor.position(), Position(6));

    let (held, nine) = (proxy.on(writes).hold(), at(&site.log, 9).await);
    let take_over = async {
        held.fired().await;
        let next = site.log.cursor("consumer").await.unwrap();
        held.release();
        next
    };
    let (late, next) = tokio::join!(cursor.commit(nine), take_over);
    assert!(late.unwrap_err().is_fenced());
    assert_eq!((next.position(), site.log.cursors().await.unwrap()[0].lag), (Position(6), 4));
}

#[tokio::test]
async fn retention_keeps_what_a_cursor_has_not_read_up_to_its_bound() {
    let site = Site::new().await.with_small_pages().await;
    fill(&site.log, 6).await.close().await.unwrap();
    let (mut slow, mut fast) =
        (site.log.cursor("slow").await.unwrap(), site.log.cursor("fast").await.unwrap());
    let nothing = Retention::default().bytes(0);
    fast.seek(Position(60)).await.unwrap();
    assert_eq!(site.log.retain(nothing).await.unwrap(), Position(0));
    slow.commit(at(&site.log, 19).await).await.unwrap();
    assert_eq!(site.log.retain(nothing).await.unwrap(), Position(10));

    // Past the bound the cursor is told what it has missed.
    assert_eq!(site.log.retain(nothing.unread_bytes(1)).await.unwrap(), Position(50));
    assert!(matches!(collect(slow.read()).await, Err(Error::LogTruncated { .. })));
    assert!(matches!(slow.seek(Position(49)).await, Err(Error::LogTruncated { .. })));
    slow.seek(Position(50)).await.unwrap();

    let writer = site.log.writer().retention(nothing).await.unwrap();
    append(&writer, 60..70).await;
    writer.roll().await.unwrap();
    assert_records(slow.read(), 50..70).await;
    slow.seek(Position(70)).await.unwrap();
    writer.close().await.unwrap();
    assert_eq!(site.log.info().await.unwrap().first, Position(60));
}

#[tokio::test]
async fn retention_does_not_pass_a_cursor_that_is_made_while_it_runs() {
    let site = Site::new().await;
    fill(&site.log, 2).await.close().await.unwrap();
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let (log, held) =
        (site.through(&far), proxy.on(Match::request(Op::Multi).path_contains("_log")).hold());
    let subscribe = async {
        held.fired().await;
        site.log.cursor("new").await.unwrap();
        held.release();
    };
    let (first, ()) = tokio::join!(log.retain(Retention::default().bytes(0)), subscribe);
    assert_eq!(first.unwrap(), Position(0));
}

#[tokio::test]
async fn retention_does_not_pass_a_cursor_that_moves_back_while_it_runs() {
    let site = Site::new().await;
    fill(&site.log, 2).await.close().await.unwrap();
    let mut cursor = site.log.cursor("consumer").await.unwrap();
    cursor.commit(at(&site.log, 20).await).await.unwrap();
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let log = site.through(&far);
    let held = proxy.on(Match::request(Op::Multi).path_contains("_log")).hold();
    let rewind = async {
        held.fired().await;
        cursor.seek(Position(15)).await.unwrap();
        held.release();
    };
    let (first, ()) = tokio::join!(log.retain(Retention::default().bytes(0)), rewind);
    assert_eq!(first.unwrap(), Position(10));
    assert_records(cursor.read(), 15..20).await;
}
