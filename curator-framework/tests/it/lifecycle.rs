//! Starting, deadlines and closing.

use std::time::Duration;

use crate::support::*;

on_both_drivers!(
    calls_wait_for_the_first_connection,
    calls_end_at_their_deadline_and_are_never_sent_later,
    close_ends_every_pending_call,
    close_waits_for_clean_up,
    dropping_the_last_handle_closes_the_session,
    the_clients_retry_policy_bounds_the_attempts,
    a_provider_names_the_servers,
);

const BRIEF: Duration = Duration::from_millis(50);

async fn calls_wait_for_the_first_connection(site: Site) {
    site.proxy.refuse();
    let error =
        not_sent(site.builder().connection_timeout(BRIEF).connect().await, ErrorKind::Timeout);
    assert!(error.to_string().contains("no ZooKeeper server could be reached"), "{error}");

    let zk = site.builder().start().unwrap();
    assert_eq!((zk.lifecycle(), zk.connection_state()), (Lifecycle::Started, None));
    let names_the_server = async || {
        let error = not_sent(zk.wait_until_connected(BRIEF).await, ErrorKind::Timeout).to_string();
        error.contains(&format!("{}: ", site.proxy.address())) && error.contains("refused")
    };
    eventually("the error says why", names_the_server).await;
    let early = zk.create("/a").send();
    site.proxy.accept();
    zk.wait_until_connected(PATIENCE).await.unwrap();
    assert_eq!(early.await.unwrap().path, "/a");
}

async fn calls_end_at_their_deadline_and_are_never_sent_later(site: Site) {
    site.proxy.refuse();
    let zk = site.builder().operation_timeout(BRIEF).start().unwrap();
    not_sent(zk.create("/a").await, ErrorKind::Timeout);
    let patient = zk.ensure_path("/b").deadline(Deadline::Never).send();
    not_sent(zk.create("/c").deadline(std::time::Instant::now()).await, ErrorKind::Timeout);
    not_sent(
        zk.transaction().create("/d", "").timeout(2 * BRIEF).commit().await,
        ErrorKind::Timeout,
    );
    drop(zk.create("/e").deadline(Deadline::Never).send());
    site.proxy.accept();
    patient.await.unwrap();
    assert_eq!(names(&site.rival().await, "/").await, ["b"]);

    let held = site.proxy.on(Match::reply(Frame::SetData)).hold();
    let set = zk.set("/b", "").timeout(Duration::from_secs(1)).send();
    held.fired().await;
    unknown(set.await);
}

/// CURATOR-673, CURATOR-720.
async fn close_ends_every_pending_call(site: Site) {
    let zk = site.client().await;
    site.proxy.sever();
    until_disconnected(&zk).await;
    let forever = retry::Forever { pause: BRIEF };
    let read = zk.get("/").deadline(Deadline::Never).retry_policy(forever).send();
    let write = zk.create("/a/b").with_parents().deadline(Deadline::Never).send();
    let view = zk.with_namespace("other").unwrap();
    within("the client closes", async { tokio::join!(view.close(), zk.closing()) }).await;
    assert_eq!(zk.lifecycle(), Lifecycle::Stopped);
    not_sent(read.await, ErrorKind::Closed);
    not_sent(write.await, ErrorKind::Closed);
    not_sent(zk.exists("/").await, ErrorKind::Closed);
    not_sent(zk.in_background(|zk| zk.exists("/").send()).await, ErrorKind::Closed);
    assert!(zk.background_errors().next().await.is_none());
}

async fn close_waits_for_clean_up(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a").await.unwrap();
    let (go_on, gate) = tokio::sync::oneshot::channel();
    drop(zk.in_background(|zk| async move {
        gate.await.unwrap();
        zk.delete("/a").await
    }));
    let while_stopping = async {
        zk.closing().await;
        assert_eq!(zk.lifecycle(), Lifecycle::Stopping);
        not_sent(zk.exists("/").await, ErrorKind::Closed);
        go_on.send(()).unwrap();
    };
    tokio::join!(zk.close(), while_stopping);
    until_gone(&rival, "/a").await;
}

async fn dropping_the_last_handle_closes_the_session(site: Site) {
    let zk = site.connect(site.builder().session_timeout(2 * PATIENCE)).await;
    let view = zk.pinned();
    let session = zk.session();
    drop(zk);
    view.create("/a").mode(CreateMode::Ephemeral).await.unwrap();
    drop(view);
    assert_eq!(within("the session ends", session.ended()).await, SessionEnd::Closed);
    until_gone(&site.rival().await, "/a").await;
    eventually("no connection is left", async || site.proxy.open() == 0).await;
}

async fn the_clients_retry_policy_bounds_the_attempts(site: Site) {
    let twice = retry::NTimes { retries: 2, pause: Duration::ZERO };
    let zk = site.connect(site.builder().retry_policy(twice)).await;
    let _lost = site.proxy.on(site.requests(Frame::GetData)).always().cut();
    assert_eq!(zk.get("/").await.unwrap_err().kind(), ErrorKind::ConnectionLoss);
    assert_eq!(site.proxy.count(site.requests(Frame::GetData)), 3);
}

async fn a_provider_names_the_servers(site: Site) {
    let servers: ConnectString = site.proxy.connect_string().parse().unwrap();
    let zk = site.connect(site.driven(CuratorBuilder::with_provider(servers))).await;
    assert!(is_there(&zk, &site.namespace).await);
}

#[tokio::test]
async fn clean_up_that_cannot_finish_does_not_keep_the_client_open() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut errors = zk.background_errors();
    let _held = site.proxy.on(site.requests(Frame::Delete)).hold();
    drop(zk.delete("/a").guaranteed().send());
    site.proxy.sever();
    within("the client closes", zk.close()).await;
    let error = errors.next().await.unwrap().unwrap();
    assert_eq!((error.kind(), error.path()), (ErrorKind::Closed, Some(&path("/a"))));
}

#[tokio::test]
async fn a_job_that_panics_has_an_unknown_outcome_and_harms_no_other() {
    let site = Site::new().await;
    let zk = site.client().await;
    let faulty = zk.in_background::<(), _, _>(|zk| async move {
        zk.create("/a").await?;
        std::panic::resume_unwind(Box::new("a faulty job"))
    });
    unknown(faulty.await);
    zk.delete("/a").guaranteed().await.unwrap();
}

#[test]
fn handles_and_futures_can_move_between_threads() {
    fn shared<T: Send + Sync>() {}
    fn sent(_: impl Send) {}
    shared::<(Curator, CuratorBuilder, Transaction, Watcher, Callback, TypedNode<u8>)>();
    _ = |zk: Curator, node: TypedNode<u8>| {
        sent((zk.close(), zk.events(), zk.get("/").send(), Curator::builder("").connect()));
        sent((node.get(), node.update(|value| *value += 1)));
    };
}

#[test]
fn builders_can_be_cloned_and_awaited_and_text_may_be_owned() {
    fn builder(_: impl Clone + IntoFuture<IntoFuture: Send>) {}
    _ = |zk: Curator, node: TypedNode<u8>| {
        let text = String::new;
        builder(Curator::builder(text()).namespace(text()));
        builder(zk.transaction().compare_and_set(text(), text(), 0));
        builder(zk.create(text()));
        builder(zk.delete(text()));
        builder(zk.set(text(), text()));
        builder(zk.get(text()).watched());
        builder(zk.get_many([text()]));
        builder(zk.set_acl(text(), Acl::open()));
        builder(zk.watcher(text()));
        _ = (node.child(text()), schema::Schema::exact(text(), text()), tree::parse_acl(text()));
    };
}

#[tokio::test]
async fn an_import_checks_its_path_at_once() {
    let site = Site::new().await;
    let zk = site.builder().await.unwrap();
    not_sent(tree::Import::new(&zk, "no-slash"), ErrorKind::InvalidPath);
}
