//! Reads of many nodes.

use crate::support::*;

on_both_drivers!(each_path_has_its_own_result, batches_split_under_both_limits);

async fn each_path_has_its_own_result(site: Site) {
    let zk = site.client().await;
    zk.create("/a/b").data("1").with_parents().await.unwrap();
    zk.create("/closed").acl(anyone(Permissions::ADMIN)).await.unwrap();
    let mut nodes = zk.get_many(["/missing", "/closed", "/a/b"]).await.unwrap();
    assert_eq!(nodes.pop().unwrap().unwrap(), zk.get("/a/b").await.unwrap());
    assert_eq!(refused(nodes.pop().unwrap(), ErrorKind::NoAuth).path().unwrap(), "/closed");
    assert_eq!(refused(nodes.pop().unwrap(), ErrorKind::NoNode).path().unwrap(), "/missing");

    let mut lists = zk.children_many(["/a", "/missing"]).await.unwrap();
    refused(lists.pop().unwrap(), ErrorKind::NoNode);
    assert_eq!(lists.pop().unwrap().unwrap(), ["b"]);
    assert!(zk.get_many([""; 0]).await.unwrap().is_empty());
    not_sent(zk.get_many(["/a", "b"]).await, ErrorKind::InvalidPath);
}

async fn batches_split_under_both_limits(site: Site) {
    let zk = site.connect(site.builder().max_request_bytes(1024).max_reply_bytes(4096)).await;
    let rival = site.rival().await;
    let size = |index: usize| if index == 77 { 5000 } else { index * 37 % 900 };
    let paths: Vec<_> = (0..200).map(|index| format!("/node-{index}")).collect();
    let nodes = paths.iter().enumerate();
    nodes
        .fold(rival.transaction(), |all, (index, path)| all.create(path, vec![0; size(index)]))
        .commit()
        .await
        .unwrap();

    let frame = if site.is_wire { Frame::MultiRead } else { Frame::GetData };
    let lost = site.proxy.on(site.requests(frame)).skip(3).lose_reply();
    let nodes = zk.get_many(&paths).await.unwrap();
    assert!(lost.has_fired());
    assert_eq!(nodes.len(), paths.len());
    for (index, node) in nodes.into_iter().enumerate() {
        match node {
            Ok(node) => assert_eq!((node.data.len(), index == 77), (size(index), false)),
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::TooLarge { limit: 4096, .. }));
                assert_eq!(error.path().unwrap(), "/node-77");
            }
        }
    }
    assert_eq!(site.proxy.count(Match::requests().when(|frame| frame.body.len() > 1024)), 0);

    site.proxy.clear_frames();
    let lists = zk.children_many(&paths).await.unwrap();
    assert_eq!(lists.iter().flatten().filter(|names| names.is_empty()).count(), 200);
    assert!(site.proxy.count(Match::request(Frame::MultiRead)) < 30);
}

#[tokio::test]
async fn all_calls_of_a_client_share_one_limit_on_the_reads_in_flight() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/a").await.unwrap();
    let held = site.proxy.on(site.requests(Frame::MultiRead)).hold();
    let gets = Vec::from_iter((0..3).map(|_| zk.get_many(["/a"; 500]).send()));
    let lists = zk.children_many(["/a"; 500]).send();
    held.fired().await;
    held.release();
    // The earlier calls are not awaited yet, and must not keep this one waiting.
    assert_eq!(lists.await.unwrap().len(), 500);
    assert_eq!(futures::future::try_join_all(gets).await.unwrap().concat().len(), 1500);

    let (mut open, mut most) = (std::collections::BTreeMap::new(), 0);
    for frame in site.proxy.frames().iter().filter(|frame| frame.op == Frame::MultiRead) {
        match frame.direction {
            curator_test::Direction::ToServer => open.insert(frame.xid, frame.paths.len()),
            curator_test::Direction::ToClient => open.remove(&frame.xid),
        };
        assert!(frame.paths.len() <= 32);
        most = most.max(open.values().sum());
    }
    assert!((32..=96).contains(&most), "{most}");
}

#[tokio::test]
async fn batches_shrink_where_nodes_may_be_larger() {
    let site = Site::new().await;
    let zk = site.connect(site.builder().max_request_bytes(8 << 20)).await;
    zk.get_many(["/"; 40]).await.unwrap();
    assert_eq!(site.proxy.count(Match::request(Frame::MultiRead)), 10);
}
