use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use curator_recipes::Curator;
use curator_recipes::cache::Status;
use curator_recipes::discovery::{DownPolicy, Random, Registration, ServiceProvider, Sticky};
use curator_test::{PATIENCE, eventually};
use futures::future::join_all;

use super::{discovery, instance};
use crate::support::Site;

async fn register(zk: &Curator, ids: &[&str]) -> Vec<Registration> {
    join_all(ids.iter().map(async |id| discovery(zk).register(instance(id)).await.unwrap())).await
}

fn choices(provider: &ServiceProvider, count: usize) -> Vec<String> {
    let mut ids =
        Vec::from_iter((0..count).map(|_| provider.instance().unwrap().value().id.clone()));
    ids.sort();
    ids
}

#[tokio::test]
async fn round_robin_passes_over_disabled_filtered_and_failing_instances() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let provider = discovery(&zk).provider("billing").filter(|it| it.id != "d");
    let policy = DownPolicy { window: Duration::MAX, ..DownPolicy::default() };
    let provider = provider.down_policy(policy).await.unwrap();
    assert!(provider.instance().is_none());

    let mut registrations = register(&zk, &["a", "b", "c", "d"]).await;
    provider.cache().catch_up().await.unwrap();
    assert_eq!(choices(&provider, 6), ["a", "a", "b", "b", "c", "c"]);
    registrations[2].update(|it| it.enabled = false).await.unwrap();
    provider.cache().catch_up().await.unwrap();

    proxy.sever();
    provider.cache().wait_until(PATIENCE, |now| now.status() == Status::Stale).await.unwrap();
    let a = &provider.instances()[0];
    provider.note_error(a);
    assert_eq!(choices(&provider, 2), ["a", "b"]);
    provider.note_error(a);
    assert_eq!(choices(&provider, 2), ["b", "b"]);
}

#[tokio::test]
async fn random_reaches_all_and_sticky_stays_until_its_instance_goes() {
    let zk = Site::new().await.client().await;
    let mut registrations = register(&zk, &["a", "b", "c"]).await;
    let random = discovery(&zk).provider("billing").strategy(Random).await.unwrap();
    assert_eq!(BTreeSet::from_iter(choices(&random, 200)).len(), 3);

    let sticky = discovery(&zk).provider("billing").strategy(Sticky::new(Random)).await.unwrap();
    let first = choices(&sticky, 1).remove(0);
    let place = registrations.iter().position(|it| it.instance().id == first).unwrap();
    registrations[place].update(|it| it.port = Some(81)).await.unwrap();
    sticky.cache().catch_up().await.unwrap();
    assert_eq!(choices(&sticky, 50), vec![first.clone(); 50]);

    registrations.remove(place).unregister().await.unwrap();
    sticky.cache().catch_up().await.unwrap();
    let next = BTreeSet::from_iter(choices(&sticky, 50));
    assert!(next.len() == 1 && !next.contains(&first));
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn a_tower_balancer_follows_the_instances() {
    use tower::balance::p2c::Balance;
    use tower::load::Constant;
    use tower::{BoxError, Service, ServiceExt, service_fn};

    let zk = Site::new().await.client().await;
    let mut registrations = register(&zk, &["a", "b"]).await;
    let cache = discovery(&zk).cache("billing").await.unwrap();
    let services = cache.discover(|instance| {
        let uri = instance.uri();
        Some(service_fn(move |()| std::future::ready(Ok::<_, BoxError>(uri.clone()))))
    });
    let mut balancer = Balance::new(Constant::new(services, 1));
    let mut check = async |expected: &[&str]| {
        cache.catch_up().await.unwrap();
        let mut reached = BTreeSet::new();
        for _ in 0..200 {
            reached.insert(balancer.ready().await.unwrap().call(()).await.unwrap());
        }
        assert_eq!(Vec::from_iter(reached), expected);
    };
    check(&["http://a:80", "http://b:80"]).await;
    registrations[0].update(|it| it.port = Some(81)).await.unwrap();
    registrations[1].update(|it| it.enabled = false).await.unwrap();
    check(&["http://a:81"]).await;
    registrations[1].update(|it| it.enabled = true).await.unwrap();
    registrations.remove(0).unregister().await.unwrap();
    check(&["http://b:80"]).await;
}

#[tokio::test]
async fn a_choice_looks_at_no_other_instance_until_something_changes() {
    let zk = Site::new().await.client().await;
    let mut registrations = register(&zk, &["a", "b", "c"]).await;
    let looks = Arc::new(AtomicUsize::new(0));
    let count = looks.clone();
    let provider = discovery(&zk).provider("billing").filter(move |_| {
        count.fetch_add(1, Ordering::Relaxed);
        true
    });
    let policy = DownPolicy { errors: 1, window: Duration::from_millis(300) };
    let provider = provider.down_policy(policy).await.unwrap();
    choices(&provider, 100);
    provider.cache().catch_up().await.unwrap();
    choices(&provider, 100);
    assert_eq!(looks.load(Ordering::Relaxed), 3);

    registrations.pop().unwrap().unregister().await.unwrap();
    provider.cache().catch_up().await.unwrap();
    assert!(!choices(&provider, 100).contains(&"c".into()));
    assert_eq!(looks.load(Ordering::Relaxed), 3 + 2);

    let noted = tokio::time::Instant::now();
    provider.note_error(&provider.instance().unwrap());
    eventually("it is back", async || provider.instances().len() == 2).await;
    assert!(noted.elapsed() >= policy.window);
}

#[tokio::test]
async fn an_instance_of_druid_is_provided() {
    let zk = Site::new().await.client().await;
    let json = r#"{"name":"druid:broker","id":"1","address":"host","port":8082,"sslPort":-1,
        "payload":null,"registrationTimeUTC":1,"serviceType":"DYNAMIC","uriSpec":null}"#;
    zk.create("/services/druid:broker/1").data(json).with_parents().await.unwrap();
    let provider = discovery(&zk).provider("druid:broker").await.unwrap();
    assert_eq!(provider.instance().unwrap().value().uri(), "http://host:8082");
}
