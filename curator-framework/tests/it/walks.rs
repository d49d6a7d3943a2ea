//! Walks, and the work on whole trees that is built on them.

use futures::TryStreamExt;

use crate::support::*;

/// Creates `/t` with `width` children, each with two children. Returns all paths in walk order.
async fn bushy_tree(zk: &Curator, width: usize) -> Vec<String> {
    let folders = (0..width).flat_map(|n| ["", "/a", "/b"].map(|leaf| format!("/t/{n:03}{leaf}")));
    let paths: Vec<_> = std::iter::once("/t".to_owned()).chain(folders).collect();
    paths.iter().fold(zk.transaction(), |all, path| all.create(path, "")).await.unwrap();
    paths
}

async fn visited(walk: ops::Walk) -> Vec<String> {
    walk.into_stream().map_ok(|visit| visit.path.to_string()).try_collect().await.unwrap()
}

#[tokio::test]
async fn a_walk_keeps_its_order_while_it_reads_ahead() {
    let site = Site::new().await;
    let zk = site.client().await;
    let paths = bushy_tree(&zk, 150).await;
    assert_eq!(visited(zk.walk("/t")).await, paths);

    let folders = paths[1..].chunks(3).flat_map(|nodes| [&nodes[1], &nodes[2], &nodes[0]]);
    let children_first: Vec<_> = folders.chain([&paths[0]]).cloned().collect();
    assert_eq!(visited(zk.walk("/t").children_first()).await, children_first);

    for depth in [0, 1] {
        let is_shallow = |path: &&String| path.matches('/').count() <= depth + 1;
        let shallow: Vec<_> = paths.iter().filter(is_shallow).cloned().collect();
        assert_eq!(visited(zk.walk("/t").max_depth(depth)).await, shallow);
    }
}

#[tokio::test]
async fn a_walk_skips_a_deleted_node_and_reports_an_unreadable_one() {
    let site = Site::new().await;
    let zk = site.client().await;
    bushy_tree(&zk, 2).await;
    zk.set_acl("/t/001", anyone(Permissions::ADMIN)).await.unwrap();
    let mut visits = zk.walk("/t").into_stream();
    assert_eq!(visits.try_next().await.unwrap().unwrap().path, "/t");
    zk.delete("/t/000").recursive().await.unwrap();
    let rest = visits.map_ok(|visit| (visit.path, visit.refusal.map(|error| error.kind())));
    let rest: Vec<_> = rest.try_collect().await.unwrap();
    assert_eq!(rest, [(path("/t/001"), Some(ErrorKind::NoAuth))]);
    refused(zk.walk("/missing").into_stream().try_next().await, ErrorKind::NoNode);
}

/// A call has several requests in flight, so their number bounds the round trips from above.
#[tokio::test]
async fn walks_and_recursive_deletes_send_no_request_per_folder() {
    let site = Site::new().await;
    let zk = site.client().await;
    let nodes = bushy_tree(&zk, 320).await.len();
    let requests = |frame| site.proxy.count(Match::request(frame));
    let full_batches = nodes / 32;

    site.proxy.clear_frames();
    assert_eq!(visited(zk.walk("/t")).await.len(), nodes);
    let listings = requests(Frame::MultiRead);
    assert!((full_batches..=full_batches + 3).contains(&listings), "{listings}");

    site.proxy.clear_frames();
    zk.delete("/t").recursive().await.unwrap();
    let (listings, deletes) = (requests(Frame::MultiRead), requests(Frame::Multi));
    assert!(listings <= full_batches + 3 && deletes <= 6, "{listings}, {deletes}");
    assert!(!is_there(&zk, "/t").await);
}
