//! Logs with many ledgers. What a call costs is counted in requests and bytes.

use curator_test::{Match, Op, Proxy};
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::log::{Position, Retention};

use super::{Site, append, assert_records, entry};
use crate::support::{client_behind_proxy, payload};

const LEDGERS: u64 = 100_000;
const PAGE: u64 = 128;
/// The ledgers that the test reads. The others are only listed, under ids that nobody has.
const REAL: [u64; 4] = [300, 50_000, 77_750, 99_950];

/// The end of the first `count` ledgers, each with one record and as large as ledgers come.
fn mark(count: u64) -> String {
    format!("[{count},{},{}]", count << 28, 1_700_000_000_000 + count)
}

/// Checks what has passed the proxy since the last check.
#[track_caller]
fn assert_cheap(proxy: &Proxy, most: usize) {
    let requests = proxy.count(Match::requests().when(|frame| frame.op != Op::Ping));
    let largest = proxy.frames().iter().map(|frame| frame.body.len()).max().unwrap();
    assert!(requests <= most && largest < 16 << 10, "{requests} requests, up to {largest} bytes");
    proxy.clear_frames();
}

#[tokio::test]
async fn a_log_of_100_000_ledgers_costs_little_more_than_a_short_one() {
    let site = Site::new().await;
    let mut ids: Vec<_> = (0..LEDGERS).map(|number| 1_000_000_000 + number).collect();
    for number in REAL {
        let ledger = site.bk.create_ledger().await.unwrap();
        ledger.append(entry(number, 0, &[&payload(number)])).await.unwrap();
        ids[number as usize] = ledger.close().await.unwrap().id().0;
    }
    let page = |number: u64| {
        let ledgers = (number * PAGE..LEDGERS.min((number + 1) * PAGE))
            .map(|at| format!("[{},{}]", ids[at as usize], mark(at + 1)));
        let ledgers = ledgers.collect::<Vec<_>>().join(",");
        format!(r#"{{"start":{},"ledgers":[{ledgers}]}}"#, mark(number * PAGE))
    };
    site.log.create().await.unwrap();
    let (folder, pages) = (site.folder().await, LEDGERS / PAGE);
    let store = |number| {
        let data = format!("curator-log 1\n{}", page(number));
        site.bk.zookeeper().create(format!("{folder}/{number}")).data(data).into_future()
    };
    stream::iter(0..pages).map(store).buffered(16).try_collect::<Vec<_>>().await.unwrap();
    site.edit_head(r#""pages":0"#, &format!(r#""pages":{pages}"#)).await;
    site.edit_head(r#"{"start":[0,0,0],"ledgers":[]}"#, &page(pages)).await;

    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let log = site.through(&far);
    proxy.clear_frames();
    let info = log.info().await.unwrap();
    assert_eq!((info.ledgers, info.records(), info.bytes), (LEDGERS, LEDGERS, LEDGERS << 28));
    assert_cheap(&proxy, 3);
    for number in REAL {
        assert_records(log.read(Position(number)..=Position(number)), number..number + 1).await;
        assert_cheap(&proxy, 16);
    }

    // Enough rolls to fill a page, so that the head is seen at its largest.
    let writer = log.writer().await.unwrap();
    assert_cheap(&proxy, 40);
    let rolls = PAGE - LEDGERS % PAGE + 1;
    for position in LEDGERS..LEDGERS + rolls {
        append(&writer, position..position + 1).await;
        writer.roll().await.unwrap();
        assert_cheap(&proxy, 40);
    }
    writer.close().await.unwrap();
    assert!(site.head().await.contains(&format!(r#""pages":{}"#, pages + 1)));
    assert_records(site.log.read(Position(LEDGERS)..), LEDGERS..LEDGERS + rolls).await;
    proxy.clear_frames();

    // Deleting a ledger takes a request for itself and one for each folder that it leaves empty.
    assert_eq!(log.truncate(Position(2)).await.unwrap(), Position(2));
    assert_cheap(&proxy, 10 + 2 * 3);
    let kept = Retention::default().bytes((LEDGERS - 299) << 28);
    assert_eq!(log.retain(kept).await.unwrap(), Position(299));
    assert_cheap(&proxy, 30 + 297 * 3);
    assert_records(log.read(Position(300)..=Position(300)), 300..301).await;
    let listed = log.ledgers().try_fold(0, async |count, _| Ok(count + 1)).await.unwrap();
    assert_eq!(listed, LEDGERS - 299 + rolls + 1);
    assert_cheap(&proxy, pages as usize + 20);
    site.bk.zookeeper().delete(site.log.path()).recursive().await.unwrap();
}
