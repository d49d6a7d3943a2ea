//! Nodes that cannot be read or decoded.

use std::time::Duration;

use curator_recipes::cache::{Cache, CacheEvent, Status};
use curator_recipes::schema::SchemaSet;
use curator_recipes::{Acl, Auth, Curator, ErrorKind, Identity, Json, Permissions};
use curator_test::{Match, Op, PATIENCE, ZooKeeper, within};
use futures::StreamExt;

use super::{expect, paths, put, text, waiting};
use crate::support::Site;

async fn super_user(site: &Site) -> Curator {
    let zk = site.client().await;
    let (user, password) = ZooKeeper::SUPER_USER.split_once(':').unwrap();
    zk.session().add_auth(Auth::digest(user, password)).await.unwrap();
    zk
}

fn unreadable() -> Vec<Acl> {
    vec![Acl::new(Permissions::CREATE, Identity::ANYONE)]
}

#[tokio::test]
async fn an_unreadable_subtree_is_reported_and_harms_nothing_else() {
    let site = Site::new().await;
    let (zk, admin) = (site.client().await, super_user(&site).await);
    put(&admin, "/t/secret/x", "1").await;
    admin.set_acl("/t/secret", unreadable()).await.unwrap();
    let mut errors = zk.background_errors();
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    let mut events = cache.subscribe();
    expect(&mut events, &["+/t=", "!/t/secret NoAuth", "InSync"]).await;
    let error = within("a report", errors.next()).await.unwrap().unwrap();
    assert_eq!(*error.path().unwrap(), "/t/secret");
    assert_eq!(Cache::tree(&zk, "/t/secret").await.unwrap_err().kind(), ErrorKind::NoAuth);

    put(&admin, "/t/secret/y", "2").await;
    put(&admin, "/t/open", "3").await;
    expect(&mut events, &["+/t/open=3"]).await;
    assert_eq!(cache.refresh().await.unwrap().faults().count(), 1);
    expect(&mut events, &[]).await;

    admin.set_acl("/t/secret", Acl::open()).await.unwrap();
    assert_eq!(cache.refresh().await.unwrap().faults().count(), 0);
    expect(&mut events, &["+/t/secret=", "+/t/secret/x=1", "+/t/secret/y=2"]).await;
}

#[tokio::test]
async fn what_an_acl_hides_without_an_event_is_found_in_time() {
    let site = Site::new().await;
    let (zk, admin) = (site.client().await, super_user(&site).await);
    put(&admin, "/t/a/x", "1").await;
    let cache = Cache::tree(&zk, "/t").refresh_interval(Duration::from_millis(50)).await.unwrap();
    let (_, mut events) = cache.changes();
    admin.set_acl("/t/a", unreadable()).await.unwrap();
    expect(&mut events, &["-/t/a/x=1", "-/t/a=", "!/t/a NoAuth"]).await;
    admin.delete("/t/a").recursive().await.unwrap();
    cache.wait_until(PATIENCE, |now| now.faults().count() == 0).await.unwrap();
}

#[tokio::test]
async fn a_parent_that_was_made_unreadable_is_found_through_its_child() {
    let site = Site::new().await;
    let (zk, admin) = (site.client().await, super_user(&site).await);
    put(&admin, "/t", "").await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    admin.create("/t/a").acl(unreadable()).await.unwrap();
    // An older server announces the node, so the cache reports it, and has it after a refresh.
    let is_hidden = site.server.hides_unreadable_nodes().await;
    assert_eq!(cache.sync().await.unwrap().faults().count(), usize::from(!is_hidden));
    admin.set_acl("/t/a", Acl::open()).await.unwrap();
    put(&admin, "/t/a/x", "").await;
    let now = if is_hidden { cache.sync().await } else { cache.refresh().await };
    assert_eq!(paths(&now.unwrap()), ["/t", "/t/a", "/t/a/x"]);
}

#[tokio::test]
async fn a_node_that_the_schemas_forbid_is_reported_and_harms_nothing_else() {
    let site = Site::new().await;
    let writer = site.client().await;
    put(&writer, "/t/1", "a").await;
    let schemas = r#"[{"name": "numbered", "path": "/t(/[0-9])?", "isRegex": true}]"#;
    let zk = Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let zk = zk.schemas(SchemaSet::from_json(schemas).unwrap().strict()).connect().await.unwrap();
    let cache = Cache::children(&zk, "/t").await.unwrap();
    let (_, mut events) = cache.changes();

    writer.transaction().create("/t/2", "b").create("/t/stray", "").commit().await.unwrap();
    expect(&mut events, &["+/t/2=b", "!/t/stray SchemaViolation"]).await;
    assert_eq!(paths(&cache.refresh().await.unwrap()), ["/t/1", "/t/2"]);
    writer.delete("/t/stray").await.unwrap();
    assert_eq!(cache.sync().await.unwrap().faults().count(), 0);
}

#[tokio::test]
async fn data_that_does_not_decompress_keeps_its_last_good_value_and_its_children() {
    let zk = Site::new().await.client().await;
    put(&zk, "/t", "plain").await;
    zk.create("/t/a").data("1").compressed().await.unwrap();
    let builder = || Cache::tree(&zk, "/t").decompressed();
    assert_eq!(builder().await.unwrap_err().kind(), ErrorKind::InvalidData);
    let cache = builder().skip_undecodable().await.unwrap();
    let mut events = cache.subscribe();
    expect(&mut events, &["!/t InvalidData", "+/t/a=1", "InSync"]).await;

    put(&zk, "/t/a", "plain").await;
    expect(&mut events, &["!/t/a InvalidData"]).await;
    assert_eq!(text(cache.refresh().await.unwrap().get("/t/a").unwrap()), "1");
    zk.set("/t/a", "2").compressed().await.unwrap();
    expect(&mut events, &["/t/a=1>2"]).await;
    zk.transaction().delete("/t/a").create("/t/a", "plain").commit().await.unwrap();
    expect(&mut events, &["-/t/a=2", "!/t/a InvalidData"]).await;
}

#[tokio::test]
async fn a_typed_cache_passes_over_parents_and_reports_bad_values() {
    let zk = Site::new().await.client().await;
    put(&zk, "/t/limits/rate", "\u{feff} 5\r\n").await;
    put(&zk, "/t/typo", "five").await;
    let cache = Cache::tree(&zk, "/t").typed::<u32>().skip_undecodable().await.unwrap();
    let check = async |rate: u32, faulty: &[&str]| {
        let now = cache.catch_up().await.unwrap();
        assert_eq!(paths(&now), ["/t/limits/rate"]);
        assert_eq!(*now.get("/t/limits/rate").unwrap().value(), rate);
        assert_eq!(Vec::from_iter(now.faults().map(|e| e.path().unwrap().as_str())), faulty);
    };
    check(5, &["/t/typo"]).await;
    put(&zk, "/t/limits/rate", "").await;
    check(5, &["/t/limits/rate", "/t/typo"]).await;
    put(&zk, "/t/limits/rate", "6").await;
    check(6, &["/t/typo"]).await;
    let same: Cache<u32> =
        Cache::tree(&zk, "/t").with_codec(Json).skip_undecodable().await.unwrap();
    assert_eq!(Vec::from_iter(same.snapshot().iter().map(|entry| *entry.value())), [6]);
}

#[tokio::test]
async fn a_cache_does_not_start_on_a_node_that_does_not_decode() {
    let zk = Site::new().await.client().await;
    put(&zk, "/t/rate", "-5").await;
    let message = "/t/rate: invalid data: invalid value: integer `-5`, expected u32";
    for builder in [Cache::node(&zk, "/t/rate"), Cache::tree(&zk, "/t")] {
        let error = builder.typed::<u32>().await.unwrap_err();
        assert!(error.to_string().starts_with(message), "{error}");
    }

    let cache = Cache::node(&zk, "/t/rate").typed::<u32>().start().unwrap();
    assert_eq!(cache.ready().await.unwrap_err().kind(), ErrorKind::InvalidData);
    for edit in ["5", "five"] {
        put(&zk, "/t/rate", edit).await;
        cache.catch_up().await.unwrap();
        assert_eq!(*cache.ready().await.unwrap().get("/t/rate").unwrap().value(), 5);
    }
}

#[tokio::test]
async fn a_cache_fails_past_its_limit_in_bytes_and_recovers_below_it() {
    const LIMIT: usize = 250_000;
    let zk = Site::new().await.client().await;
    let add = async |path: &str| {
        zk.create(path).data(vec![0; 100_000]).compressed().with_parents().await.unwrap()
    };
    let is_over = |error: &curator_recipes::Error| {
        matches!(error.kind(), ErrorKind::TooLarge { limit: LIMIT, .. })
            && error.to_string().contains("max_bytes")
    };
    let builder = || Cache::children(&zk, "/t").decompressed().max_bytes(LIMIT);
    add("/t/a").await;
    add("/t/b").await;
    let cache = builder().await.unwrap();
    let (mut errors, (_, mut events)) = (zk.background_errors(), cache.changes());

    add("/t/c").await;
    assert!(is_over(&cache.catch_up().await.unwrap_err()));
    assert!(is_over(&within("a report", errors.next()).await.unwrap().unwrap()));
    assert!(is_over(&cache.refresh().await.unwrap_err()));
    assert!(is_over(cache.snapshot().faults().next().unwrap()));
    let told = waiting(&mut events);
    assert!(matches!(told[..], [CacheEvent::Failed(_), CacheEvent::Status(Status::Stale)]));
    assert_eq!(paths(&cache.snapshot()), ["/t/a", "/t/b"]);
    assert!(is_over(&builder().await.unwrap_err()));
    assert_eq!(builder().stats_only().max_bytes(1200).await.unwrap().snapshot().len(), 3);

    zk.delete("/t/a").await.unwrap();
    let now = cache.refresh().await.unwrap();
    assert_eq!((paths(&now), now.status()), (vec!["/t/b", "/t/c"], Status::InSync));
    assert_eq!(now.faults().count(), 0);
}

#[tokio::test]
async fn a_decoder_that_panics_closes_the_cache() {
    let zk = Site::new().await.client().await;
    let cache = Cache::node(&zk, "/n").decode_with::<()>(|_, _| panic!("a bug")).await.unwrap();
    put(&zk, "/n", "").await;
    assert_eq!(cache.catch_up().await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(cache.status(), Status::Closed);
}

#[tokio::test]
async fn a_server_without_persistent_watches_is_an_error() {
    const UNIMPLEMENTED: [u8; 4] = (-6_i32).to_be_bytes();
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let refusal = |reply: &mut Vec<u8>| reply[12..16].copy_from_slice(&UNIMPLEMENTED);
    let _rule = proxy.on(Match::reply(Op::AddWatch)).rewrite(refusal);
    assert_eq!(Cache::tree(&zk, "/t").await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn data_and_lists_over_the_reply_limit_are_reported_and_harm_nothing_else() {
    let site = Site::new().await;
    let writer = site.client().await;
    put(&writer, "/t/big", &"x".repeat(100_000)).await;
    put(&writer, "/t/small", "1").await;
    for letter in ["a", "b"] {
        put(&writer, &format!("/t/wide/{}", letter.repeat(50_000)), "").await;
    }
    let zk = Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let zk = zk.max_reply_bytes(80_000).connect().await.unwrap();
    let now = Cache::tree(&zk, "/t").await.unwrap().snapshot();
    assert_eq!(paths(&now), ["/t", "/t/small"]);
    assert!(now.faults().all(|error| matches!(error.kind(), ErrorKind::TooLarge { .. })));
    assert_eq!(Vec::from_iter(now.faults().map(|e| e.path().unwrap().name())), ["big", "wide"]);
}
