//! Reads, sets, ACLs, compression and the limits on sizes.

use crate::support::*;

on_both_drivers!(
    reads_show_what_was_set,
    calls_that_are_sent_start_in_order,
    acls_are_read_set_and_enforced,
    compression_is_chosen_by_the_call,
    compress_all_covers_calls_that_do_not_opt_out,
    decompression_is_bounded,
    an_oversized_write_names_the_limit_and_is_not_sent,
    an_oversized_reply_names_the_limit_and_is_not_retried,
);

async fn reads_show_what_was_set(site: Site) {
    let zk = site.client().await;
    assert_eq!(zk.exists("/a").await.unwrap(), None);
    refused(zk.set("/a", "").await, ErrorKind::NoNode);
    refused(zk.children("/a").await, ErrorKind::NoNode);
    zk.create("/a/b").with_parents().await.unwrap();
    zk.set("/a", [0, 255]).await.unwrap();
    refused(zk.set("/a", "stale").version(0).await, ErrorKind::BadVersion);
    let stat = zk.set("/a", vec![1, 254]).version(1).await.unwrap();
    zk.sync("/a").await.unwrap();
    assert_eq!((stat.version, stat.num_children), (2, 1));
    assert_eq!(zk.get("/a").await.unwrap(), Node { data: vec![1, 254].into(), stat });
    assert_eq!(zk.children("/a").await.unwrap(), Children { names: vec!["b".into()], stat });
    assert!(zk.client().last_zxid() >= stat.mzxid);
}

async fn calls_that_are_sent_start_in_order(site: Site) {
    let zk = site.client().await;
    let created = zk.create("/a").send();
    let calls: Vec<_> = (0..300)
        .map(|version| (zk.set("/a", "").version(version).send(), zk.children("/a").send()))
        .collect();
    for (set, listed) in calls.into_iter().rev() {
        assert_eq!(listed.await.unwrap().stat, set.await.unwrap());
    }
    created.await.unwrap();
}

async fn acls_are_read_set_and_enforced(site: Site) {
    let owner = site.connect(site.builder().auth(Auth::digest("ann", "secret"))).await;
    owner.create("/a").acl(Acl::creator_only()).await.unwrap();
    let ann = vec![Acl::new(Permissions::ALL, Identity::digest("ann", "secret"))];
    assert_eq!(owner.get_acl("/a").await.unwrap().0, ann);
    let zk = site.client().await;
    refused(zk.get("/a").await, ErrorKind::NoAuth);
    refused(zk.create("/b").acl(Acl::creator_only()).await, ErrorKind::InvalidAcl);

    let readable = [ann, anyone(Permissions::READ)].concat();
    refused(owner.set_acl("/a", readable.clone()).version(1).await, ErrorKind::BadVersion);
    assert_eq!(owner.set_acl("/a", readable).version(0).await.unwrap().aversion, 1);
    refused(zk.set("/a", "").await, ErrorKind::NoAuth);

    // The server answers credentials ahead of the reads before them.
    let reads: Vec<_> = (0..50).map(|_| zk.get("/a").send()).collect();
    zk.session().add_auth(Auth::digest("ann", "secret")).await.unwrap();
    futures::future::try_join_all(reads).await.unwrap();
    let first = zk.session();
    site.expire().await;
    first.ended().await;
    zk.set("/a", "").await.unwrap();
    owner.set_acl("/a", Acl::open()).await.unwrap();
}

const GZIP: [u8; 2] = [0x1f, 0x8b];

async fn compression_is_chosen_by_the_call(site: Site) {
    let zk = site.client().await;
    zk.create("/a").data("created").compressed().await.unwrap();
    let stored = zk.get("/a").await.unwrap();
    assert_eq!(stored.data[..2], GZIP);
    assert_eq!(stored.data, zk.compress(&path("/a"), "created".into()).unwrap());
    assert_eq!(zk.decompress(&path("/a"), stored).unwrap().data, "created");
    zk.set("/a", "set").compressed().await.unwrap();
    assert_eq!(zk.get("/a").decompressed().await.unwrap().data, "set");
    assert_eq!(zk.get("/a").decompressed().watched().await.unwrap().0.data, "set");
    assert_eq!(zk.get_many(["/a"]).decompressed().await.unwrap().remove(0).unwrap().data, "set");

    zk.set("/a", "plain").await.unwrap();
    let error = not_sent(zk.get("/a").decompressed().await, ErrorKind::InvalidData);
    assert_eq!(error.path().unwrap(), "/a");
}

/// Stores the path, with its namespace, before the data.
#[derive(Debug)]
struct Labelled;

impl Compression for Labelled {
    fn compress(&self, path: &ZPath, data: &[u8]) -> Result<Bytes> {
        Ok([path.as_bytes(), data].concat().into())
    }

    fn decompress(&self, path: &ZPath, stored: &[u8]) -> Result<Bytes> {
        Ok(stored.strip_prefix(path.as_bytes()).unwrap().into_data())
    }
}

async fn compress_all_covers_calls_that_do_not_opt_out(site: Site) {
    let zk = site.connect(site.builder().compression(Labelled).compress_all()).await;
    assert!(zk.compresses_all());
    let stored = async |path| zk.get(path).uncompressed().await.unwrap().data;
    zk.create("/a/b").data("1").with_parents().await.unwrap();
    assert_eq!(stored("/a/b").await, format!("{}/a/b1", site.namespace));
    zk.set("/a/b", "2").await.unwrap();
    assert_eq!((state(&zk, "/a").await.0, state(&zk, "/a/b").await.0), ("".into(), "2".into()));

    zk.create("/c").data("3").uncompressed().await.unwrap();
    assert_eq!(stored("/c").await, "3");
    zk.set("/c", "4").uncompressed().await.unwrap();
    assert_eq!(zk.get_many(["/c"]).uncompressed().await.unwrap().remove(0).unwrap().data, "4");
    if site.if_supported(zk.transaction().set("/c", "5").uncompressed().commit().await).is_some() {
        assert_eq!(stored("/c").await, "5");
    }
}

async fn decompression_is_bounded(site: Site) {
    let zk = site.connect(site.builder().compression(Gzip { max_bytes: 1000 })).await;
    let too_large = ErrorKind::TooLarge { size: 1001, limit: 1000 };
    zk.create("/a").data([0; 1000]).compressed().await.unwrap();
    assert_eq!(zk.get("/a").decompressed().await.unwrap().data.len(), 1000);
    not_sent(zk.set("/a", [0; 1001]).compressed().await, too_large);
    site.rival().await.set("/a", vec![0; 1 << 20]).compressed().await.unwrap();
    not_sent(zk.get("/a").decompressed().await, too_large);
}

#[track_caller]
fn assert_names_limit(error: &Error, expected: usize) {
    assert!(
        matches!(error.kind(), ErrorKind::TooLarge { size, limit } if limit == expected && size > limit)
    );
    assert!(error.to_string().contains(&format!("limit of {expected} bytes")), "{error}");
}

async fn an_oversized_write_names_the_limit_and_is_not_sent(site: Site) {
    let zk = site.client().await;
    let (session, connections) = (zk.session(), site.proxy.accepted());
    let half = Bytes::from(vec![0; 1 << 19]);
    let whole = Bytes::from(vec![0; 1 << 20]);
    for error in [
        zk.create("/a").data(whole.clone()).protected().await.unwrap_err(),
        zk.set("/", whole).await.unwrap_err(),
        zk.transaction()
            .create("/a", half.clone())
            .create("/b", half)
            .commit_once()
            .await
            .unwrap_err(),
    ] {
        assert_names_limit(&error, 1_048_575);
        assert_eq!(error.outcome(), Outcome::NotSent);
    }
    // The server takes the largest request that the client lets through.
    let ErrorKind::TooLarge { size, limit } =
        zk.set("/", vec![0; 1 << 20]).await.unwrap_err().kind()
    else {
        panic!()
    };
    zk.set("/", vec![0; (1 << 20) - (size - limit)]).await.unwrap();
    assert!(session.end_reason().is_none() && site.proxy.accepted() == connections);
}

async fn an_oversized_reply_names_the_limit_and_is_not_retried(site: Site) {
    let zk = site.connect(site.builder().max_reply_bytes(2048)).await;
    let (session, connections) = (zk.session(), site.proxy.accepted());
    zk.create("/a").data([0; 4096]).await.unwrap();
    site.rival().await.create(format!("/a/{}", "x".repeat(4096))).await.unwrap();
    assert_names_limit(&zk.get("/a").await.unwrap_err(), 2048);
    assert_names_limit(&zk.children("/a").await.unwrap_err(), 2048);
    for frame in [Frame::GetData, Frame::GetChildren] {
        assert_eq!(site.proxy.count(site.requests(frame)), 1);
    }
    assert!(is_there(&zk, "/a").await);
    assert!(session.end_reason().is_none() && site.proxy.accepted() == connections);
}
