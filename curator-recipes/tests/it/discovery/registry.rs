use std::collections::BTreeMap;

use curator_recipes::ErrorKind;
use curator_recipes::cache::{CacheEvent, Status};
use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance, ServiceType};
use curator_recipes::nodes::GroupMember;
use curator_test::{Match, Op, PATIENCE, eventually, within};
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::{discovery, instance};
use crate::nodes::children;
use crate::support::Site;

#[tokio::test]
async fn every_type_is_registered_updated_queried_and_unregistered() {
    use ServiceType::{Dynamic, DynamicSequential, Permanent, Static};
    let zk = Site::new().await.client().await;
    let (services, untidy) = (discovery(&zk), ServiceDiscovery::new(&zk, " services/ ").unwrap());
    assert_eq!(services.names().await.unwrap(), [""; 0]);
    for service_type in [Dynamic, DynamicSequential, Static, Permanent] {
        let ours = ServiceInstance { service_type, ..instance("a") };
        let mut registration = services.register(ours.clone()).await.unwrap();
        assert_eq!(services.names().await.unwrap(), ["billing"]);
        assert_eq!(untidy.instances("billing\n").await.unwrap(), [ours]);

        registration.update(|it| it.port = Some(81)).await.unwrap();
        let [node] = &children(&zk, "/services/billing").await[..] else { panic!("one node") };
        assert_eq!(node == "a", service_type != DynamicSequential);
        let found = services.instance("billing", node).await.unwrap().unwrap();
        assert_eq!((found.port, &found), (Some(81), &registration.instance()));
        let owner = zk.get(format!("/services/billing/{node}")).await.unwrap().stat.ephemeral_owner;
        assert_eq!(owner.is_some(), matches!(service_type, Dynamic | DynamicSequential));

        let renamed = registration.update(|it| it.id = "b".into()).await;
        assert_eq!(renamed.unwrap_err().kind(), ErrorKind::InvalidArgument);
        registration.unregister().await.unwrap();
        assert_eq!(services.instances("billing").await.unwrap(), []);
        assert_eq!(services.instance("billing", node).await.unwrap(), None);
    }
    for bad in [instance("a/b"), instance(""), ServiceInstance::new(" ", "host", 80)] {
        assert_eq!(services.register(bad).await.unwrap_err().kind(), ErrorKind::InvalidPath);
    }
}

#[tokio::test]
async fn an_instance_does_not_flap_in_its_session_and_comes_back_in_the_next() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let mut registration = discovery(&zk).register(instance("a")).await.unwrap();
    let cache = discovery(&site.client().await).cache("billing").await.unwrap();
    let (_, mut events) = cache.changes();

    for port in 81..84 {
        proxy.cut();
        registration.update(|it| it.port = Some(port)).await.unwrap();
        let now = cache.sync().await.unwrap();
        assert_eq!(now.iter().next().unwrap().stat().version, i32::from(port - 80));
        assert!(matches!(events.next().await, Some(CacheEvent::Changed { .. })));
        assert!(events.next().now_or_never().is_none());
    }

    proxy.sever();
    site.expire(&zk).await;
    cache.wait_until(PATIENCE, |now| now.is_empty()).await.unwrap();
    proxy.accept();
    let now = cache.wait_until(PATIENCE, |now| !now.is_empty()).await.unwrap();
    assert_eq!(now.iter().next().unwrap().value().port, Some(83));
}

/// CURATOR-164.
#[tokio::test]
async fn an_instance_that_is_unregistered_while_it_comes_back_stays_gone() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.create("/services/billing").with_parents().await.unwrap();
    let create = [Match::request, Match::reply].map(|of| of(Op::Multi).path_contains("billing/a"));
    for step in [Match::request(Op::Exists)].into_iter().chain(create) {
        let registration = discovery(&zk).register(instance("a")).await.unwrap();
        proxy.sever();
        site.expire(&zk).await;
        let held = proxy.on(step).hold();
        proxy.accept();
        held.fired().await;
        let (unregistered, ()) =
            tokio::join!(biased; registration.unregister(), async { held.release() });
        unregistered.unwrap();
        assert_eq!(children(&zk, "/services/billing").await, [""; 0]);
        proxy.cut();
        assert_eq!(children(&zk, "/services/billing").await, [""; 0]);
    }
}

#[tokio::test]
async fn a_static_instance_that_is_dropped_during_an_outage_is_withdrawn_after_it() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let register = async |id| {
        let fixed = ServiceInstance { service_type: ServiceType::Static, ..instance(id) };
        discovery(&zk).register(fixed).await.unwrap()
    };
    register("detached").await.detach();
    let registration = register("dropped").await;
    proxy.sever();
    site.expire(&zk).await;
    drop(registration);
    proxy.accept();
    eventually("it goes", async || children(&other, "/services/billing").await == ["detached"])
        .await;
}

/// CURATOR-574.
#[tokio::test]
async fn only_instances_are_parsed_and_one_that_does_not_parse_harms_no_other() {
    let zk = Site::new().await.client().await;
    let services = discovery(&zk);
    let _registration = services.register(instance("a")).await.unwrap();
    zk.set("/services/billing", "no instance").await.unwrap();
    zk.create("/services/billing/junk").data("{").await.unwrap();
    zk.create("/services/billing/junk/deeper").data("{").await.unwrap();

    let mut errors = zk.background_errors();
    assert_eq!(services.instances("billing").await.unwrap().len(), 1);
    let error = within("a report", errors.next()).await.unwrap().unwrap();
    assert_eq!(*error.path().unwrap(), "/services/billing/junk");
    let error = services.instance("billing", "junk").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);

    let now = services.cache("billing").await.unwrap().snapshot();
    assert_eq!((now.len(), now.status()), (1, Status::InSync));
    assert_eq!(Vec::from_iter(now.faults().map(|error| error.path().unwrap().name())), ["junk"]);
}

#[tokio::test]
async fn a_spring_payload_names_its_class_and_every_future_is_send() {
    let zk = Site::new().await.client().await;
    let metadata = BTreeMap::from([("zone".to_owned(), "b".to_owned())]);
    let task = tokio::spawn(async move {
        let services = discovery(&zk);
        let mut registration = services.register(instance("a")).await?;
        registration.update(|it| *it = it.clone().for_spring(&metadata)).await?;
        services.provider("billing").await?.cache().sync().await?;
        assert_eq!(services.instances("billing").await?, [registration.instance()]);
        GroupMember::join(&zk, "/group", "a", "").await?.leave().await?;
        let node = zk.get("/services/billing/a").await?;
        registration.unregister().await.map(|()| node)
    });
    let json: Value = serde_json::from_slice(&task.await.unwrap().unwrap().data).unwrap();
    let class = "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance";
    let expected =
        json!({"@class": class, "id": "a", "name": "billing", "metadata": {"zone": "b"}});
    assert_eq!(json["payload"], expected);
    assert_eq!(json["uriSpec"]["parts"][1], json!({"value": "address", "variable": true}));
}
