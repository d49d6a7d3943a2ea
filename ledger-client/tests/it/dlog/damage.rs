//! Damage gives an error that names the stream and the segment.

use ledger_client::dlog::{DlogError, LogStream, Start};
use ledger_client::{Error, LedgerClient};

use super::{all, fill, new_stream, next, node, refusal, text};

const SECOND: &str = "logrecs_000000000000000002";

#[track_caller]
fn assert_damaged(error: DlogError, stream: &LogStream, segment: &str, cause: &str) {
    let message = error.to_string();
    let is_named = [stream.path().as_str(), segment, cause].iter().all(|it| message.contains(it));
    assert!(is_named && matches!(error, DlogError::Damaged { .. }), "{message}");
}

/// An entry with one record, `x`.
fn entry(position: u64) -> Vec<u8> {
    let envelope = b"\x01\0\0\0\0\0\0\0\x15\0\0\0\x15";
    [&envelope[..], &(position << 16).to_be_bytes(), &2_u64.to_be_bytes(), b"\0\0\0\x01x"].concat()
}

async fn ledger(bk: &LedgerClient, entries: &[&[u8]]) -> u64 {
    let writer = bk.create_ledger().await.unwrap();
    for entry in entries {
        writer.append(entry.to_vec()).await.unwrap();
    }
    writer.close().await.unwrap().id().0
}

#[tokio::test]
async fn damaged_metadata_stops_readers_and_writers() {
    let (namespace, stream) = new_stream().await;
    fill(&stream, &["a", "b", "c"]).await;
    let (zk, path) = (namespace.ledgers().zookeeper(), node(&stream, &format!("ledgers/{SECOND}")));
    let sound = zk.get(&path).await.unwrap().data;
    for (data, cause) in
        [("5;x", "numbers"), ("9;1;1", "version 9"), ("5;1;1;7;0;0;-1", "before it")]
    {
        zk.set(&path, data).await.unwrap();
        let segment = if cause == "before it" { "logrecs_000000000000000003" } else { SECOND };
        assert_damaged(refusal(text(stream.read(Start::Oldest)).await), &stream, segment, cause);
        assert_damaged(refusal(stream.writer().await), &stream, segment, cause);
    }
    zk.set(&path, sound).await.unwrap();
    for (name, data) in [("maxtxid", "x"), ("allocation", "-1"), ("version", "1"), ("ledgers", "9")]
    {
        let sound = zk.get(node(&stream, name)).await.unwrap().data;
        zk.set(node(&stream, name), data).await.unwrap();
        let error = stream.writer().await.unwrap_err();
        assert!(matches!(
            error,
            Error::BadMetadata { .. } | Error::Dlog(DlogError::Damaged { .. })
        ));
        assert!(error.to_string().contains(stream.path().as_str()), "{error}");
        zk.set(node(&stream, name), sound).await.unwrap();
    }
    fill(&stream, &["d"]).await;
    assert_eq!(all(&stream).await, "abcd");
}

#[tokio::test]
async fn a_damaged_ledger_is_never_skipped() {
    let (namespace, stream) = new_stream().await;
    fill(&stream, &["a", "b", "c"]).await;
    let (bk, path) = (namespace.ledgers(), node(&stream, &format!("ledgers/{SECOND}")));
    let gone = ledger(bk, &[]).await;
    bk.delete_ledger(gone).await.unwrap();
    for (id, cause) in [
        (ledger(bk, &[b"\x07junk"]).await, "entry 0: its envelope"),
        (ledger(bk, &[&entry(1)[..30]]).await, "cut short"),
        (ledger(bk, &[&entry(2)]).await, "record 2 in place of 1"),
        (ledger(bk, &[]).await, "has 0 entries"),
        (gone, "does not exist"),
    ] {
        bk.zookeeper().set(&path, format!("4294967301;{id};2;2;0;2;0;0;0;0;1")).await.unwrap();
        let mut records = stream.tail(Start::Oldest);
        assert_eq!(next(&mut records).await.unwrap(), "a");
        assert_damaged(refusal(next(&mut records).await), &stream, SECOND, cause);
    }
}

#[tokio::test]
async fn recovery_leaves_no_gap_and_drops_nothing_that_it_cannot_read() {
    let (namespace, stream) = new_stream().await;
    fill(&stream, &["a"]).await;
    let (bk, zk) = (namespace.ledgers(), namespace.ledgers().zookeeper());
    let begin = async |number: u64, entries: &[&[u8]]| {
        let path = node(&stream, &format!("ledgers/inprogress_{number:018}"));
        let data = format!("5;{};2;{number};0;0;-1", ledger(bk, entries).await);
        zk.create(path).data(data).or_set().await.unwrap();
        zk.set(node(&stream, "ledgers"), number.to_string()).await.unwrap();
    };
    begin(2, &[b"\x07junk"]).await;
    assert_damaged(
        refusal(stream.writer().await),
        &stream,
        "inprogress_000000000000000002",
        "entry 0",
    );

    begin(2, &[]).await;
    begin(3, &[&entry(1)]).await;
    begin(4, &[]).await;
    let mut tail = stream.tail(Start::Oldest);
    assert_eq!([next(&mut tail).await.unwrap(), next(&mut tail).await.unwrap()], ["a", "x"]);
    let (places, read) = tokio::join!(fill(&stream, &["y"]), next(&mut tail));
    assert_eq!((places[0].segment, read.unwrap().as_str()), (4, "y"));
    assert_eq!(all(&stream).await, "axy");
}
