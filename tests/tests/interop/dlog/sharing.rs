//! Each side reads, tails, truncates and ends what the other writes.

use std::time::Duration;

use curator_test::{BookKeeper, within};
use futures::StreamExt;
use futures::future::try_join_all;
use ledger_client::Error;
use ledger_client::dlog::{DlogError, Dlsn, Namespace, Start};

use super::{Pair, dlsn, lines, next, write};

#[tokio::test]
async fn we_read_every_version_and_codec_from_any_dlsn_or_txid() {
    let (mut pair, mut all) = (Pair::new().await, Vec::new());
    let long = "z".repeat(300);
    for (txid, (version, codec)) in
        (10..).step_by(10).zip([(2, "none"), (3, "none"), (4, "lz4"), (5, "none"), (5, "lz4")])
    {
        let settings =
            [format!("ledger-metadata-layout={version}"), format!("compressionType={codec}")];
        pair.turn_to("s", &[&settings[0], &settings[1]]).await;
        let txid = |offset: u64| (txid + offset).to_string();
        pair.java.call(&["open"]).await;
        all.extend(pair.lines(&["write", &txid(0), "a", "", &long]).await);
        all.extend(pair.lines(&["set", &txid(4), "LZ4", &long, "b", &long]).await);
        pair.java.call(&["confirm"]).await;
        all.extend(pair.lines(&["set", &txid(4), "NONE", "c", ""]).await);
        all.extend(pair.lines(&["write", &txid(6), "é"]).await);
        pair.java.call(&["close"]).await;
    }
    assert_eq!(lines(pair.stream.read(Start::Oldest)).await, all);
    for (index, line) in all.iter().enumerate() {
        assert_eq!(lines(pair.stream.read(dlsn(line).next())).await, all[index + 1..]);
    }
    let txid_of = |line: &String| line.split(' ').nth(1).unwrap().parse::<u64>().unwrap();
    for txid in (0..60).step_by(2) {
        let expected = &all[all.partition_point(|line| txid_of(line) < txid)..];
        assert_eq!(lines(pair.stream.read(Start::Txid(txid))).await, expected, "from {txid}");
    }
    let info = pair.stream.info().await.unwrap();
    assert_eq!((info.records, info.last_txid, info.segments), (all.len() as u64, Some(56), 5));
}

#[tokio::test]
async fn java_reads_seeks_and_continues_a_namespace_that_we_made() {
    let mut pair = Pair::new().await;
    pair.uri += "-ours";
    let cluster = BookKeeper::shared().await.uri();
    Namespace::create(&pair.uri, &cluster).await.unwrap().close().await;
    pair.namespace = super::connect(&pair.uri, pair.uri.split('/').nth(2).unwrap()).await.unwrap();
    pair.turn_to("s", &["digestPw=sesame"]).await;

    let writer = pair.stream.writer().password("sesame").roll_bytes(500).await.unwrap();
    let payloads: Vec<_> = (0..60).map(|number| format!("record {number}")).collect();
    let mut all = try_join_all(payloads.iter().map(|it| write(&writer, it))).await.unwrap();
    all.push(write(&writer, &"x".repeat(writer.max_record_size())).await.unwrap());
    writer.close().await.unwrap();
    assert!(all.iter().any(|line| dlsn(line).slot > 0 && dlsn(line).segment > 2));
    assert_eq!(pair.java.call(&["seek", "37"]).await, all[36]);

    pair.java.call(&["open"]).await;
    let refusal = pair.java.try_call(&["write", "60", "too low"]).await.unwrap_err();
    assert!(refusal.contains("TransactionIdOutOfOrder"), "{refusal}");
    _ = pair.java.try_call(&["close"]).await;
    pair.java.call(&["open"]).await;
    all.extend(pair.lines(&["write", "62", "java"]).await);
    pair.java.call(&["close"]).await;
    pair.assert_holds(&all).await;
    let refusal = pair.stream.writer().await.unwrap_err();
    assert!(matches!(refusal.reason(), Error::WrongPassword { .. }), "{refusal}");

    pair.namespace.stream("other").unwrap().create().await.unwrap();
    assert_eq!(pair.java.call(&["list"]).await, "other s");
    pair.java.call(&["delete", "other"]).await;
    assert_eq!(pair.namespace.streams().await.unwrap(), ["s"]);
    assert!(pair.stream.delete().await.unwrap());
    assert_eq!(pair.java.call(&["list"]).await, "");
}

#[tokio::test]
async fn each_side_tails_the_other_to_the_end_of_the_stream() {
    let mut pair = Pair::new().await;
    pair.turn_to("s", &["rolling-interval=0", "maxLogSegmentBytes=60"]).await;
    pair.java.call(&["open"]).await;
    let (mut tail, mut all) = (pair.stream.tail(Start::Oldest), Vec::new());
    for txid in ["1", "2", "3", "4"] {
        all.extend(pair.lines(&["write", txid, "java"]).await);
        pair.java.call(&["confirm"]).await;
        assert_eq!(&next(&mut tail).await, all.last().unwrap());
        // The last entry, a control record, is not confirmed. That is no reason to wait or fail.
        assert_eq!(lines(pair.stream.read(Start::Oldest)).await, all);
    }
    assert!(dlsn(&all[3]).segment > 1);
    pair.java.call(&["end"]).await;
    assert!(within("the tail ends", tail.next()).await.is_none() && tail.has_ended());
    pair.java.call(&["close"]).await;
    let writer = pair.stream.writer().await.unwrap();
    let refusal = write(&writer, "more").await.unwrap_err();
    assert!(matches!(refusal, Error::Dlog(DlogError::Ended { .. })), "{refusal}");

    // When Java rolls, the new segment's node names a transaction id from the previous segment. A
    // search by id must not be misled by that.
    writer.truncate(Dlsn::new(2, 0, 0)).await.unwrap();
    assert_eq!(writer.purge().await.unwrap(), 1);
    let purged = all.partition_point(|line| dlsn(line).segment == 1);
    let error = pair.stream.read(Start::Txid(purged as u64)).next().await.unwrap().unwrap_err();
    assert!(matches!(error, Error::Dlog(DlogError::Truncated { .. })), "{error}");
    assert_eq!(lines(pair.stream.read(Start::Txid(purged as u64 + 1))).await, all[purged..]);

    pair.turn_to("ours", &[]).await;
    let writer = pair.stream.writer().await.unwrap();
    let mut all = vec![write(&writer, "a").await.unwrap()];
    pair.java.send(&["read", "1:0:0", "3"]);
    writer.roll().await.unwrap();
    all.extend([write(&writer, "b").await.unwrap(), write(&writer, "c").await.unwrap()]);
    // The writer is idle and its segment open, so only a control record can show Java the last one.
    assert_eq!(pair.java.answer().await, all.join("\n"));
    writer.end_stream().await.unwrap();
    writer.close().await.unwrap();
    pair.assert_holds(&all).await;
    assert!(pair.java.try_call(&["read", "1:0:0", "4"]).await.unwrap_err().contains("EndOfStream"));
    let refusal = match pair.java.try_call(&["open"]).await {
        Ok(_) => pair.java.try_call(&["write", "9", "more"]).await,
        refusal => refusal,
    };
    assert!(refusal.unwrap_err().contains("EndOfStream"));
}

#[tokio::test]
async fn each_side_honours_the_others_truncation() {
    let (mut pair, mut all) = (Pair::new().await, Vec::new());
    for txid in ["10", "20", "30", "40"] {
        pair.java.call(&["open"]).await;
        all.extend(pair.lines(&["write", txid, "a", "b", "c"]).await);
        pair.java.call(&["close"]).await;
    }
    pair.java.call(&["open"]).await;
    pair.java.call(&["truncate", "2:0:1"]).await;
    pair.java.call(&["close"]).await;
    for is_purged in [false, true] {
        if is_purged {
            pair.java.call(&["purge", "20"]).await;
            assert_eq!(pair.stream.info().await.unwrap().segments, 3);
        }
        assert_eq!(lines(pair.stream.read(Start::Oldest)).await, all[4..]);
        assert_eq!(lines(pair.stream.read(Start::Txid(21))).await, all[4..]);
        for start in [dlsn(&all[0]).into(), dlsn(&all[3]).into(), Start::Txid(11), Start::Txid(20)]
        {
            let error = pair.stream.read(start).next().await.unwrap().unwrap_err();
            let Error::Dlog(DlogError::Truncated { first, .. }) = error else { panic!("{error}") };
            assert_eq!(first, Dlsn::new(2, 0, 1));
        }
    }

    let writer = pair.stream.writer().await.unwrap();
    assert_eq!(writer.truncate(dlsn(&all[9])).await.unwrap(), dlsn(&all[9]));
    pair.turn_to("s", &[]).await;
    assert_eq!(pair.lines(&["read", "1:0:0", "3"]).await, all[9..]);
    assert_eq!(writer.purge().await.unwrap(), 2);
    all.extend([write(&writer, "d").await.unwrap(), write(&writer, "e").await.unwrap()]);
    writer.roll().await.unwrap();
    writer.truncate(dlsn(&all[13])).await.unwrap();
    pair.turn_to("s", &[]).await;
    assert_eq!(pair.lines(&["read", "1:0:0", "1"]).await, all[13..]);
}

#[tokio::test]
async fn subscribers_share_their_position_and_their_lock() {
    let mut pair = Pair::new().await;
    pair.turn_to("s", &["lockTimeoutSeconds=60"]).await;
    let writer = pair.stream.writer().await.unwrap();
    let all = try_join_all(["a", "b", "c"].map(|it| write(&writer, it))).await.unwrap();
    writer.close().await.unwrap();

    let mut ours = pair.stream.subscribe("billing").await.unwrap();
    ours.commit(dlsn(&all[0]).next()).await.unwrap();
    pair.java.send(&["subscribe", "billing"]);
    let (zk, lock) =
        (pair.namespace.ledgers().zookeeper(), "<default>/subscribers/billing/readLock");
    let lock = format!("{}/{lock}", pair.stream.path());
    let is_queued = async || zk.children(&lock).await.unwrap().names.len() == 2;
    curator_test::eventually("Java waits for the lock", is_queued).await;
    ours.close().await;
    assert_eq!(pair.java.answer().await, all[1]);
    let refusal = pair.stream.subscribe_until("billing", Duration::ZERO).await.unwrap_err();
    assert!(matches!(refusal, Error::Dlog(DlogError::Locked { .. })), "{refusal}");

    pair.java.call(&["commit", "billing", &dlsn(&all[2]).to_string()]).await;
    pair.java.call(&["unsubscribe"]).await;
    let ours = pair.stream.subscribe("billing").await.unwrap();
    assert_eq!(next(&mut ours.tail()).await, all[2]);
}
