//! What the tests of this crate share.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use curator_client::{
    Client, ClientBuilder, ConnectionState, Continuity, CreateMode, Error, ErrorKind, Listener,
    NewNode, Outcome, Result, Session, ZPath,
};
use curator_test::{Match, Op, PATIENCE, Proxy, Rule, ZooKeeper, within};
use futures::StreamExt;
use proptest::prelude::*;

/// A builder that is patient enough for a busy machine.
pub(crate) fn builder(connect_string: impl AsRef<str>) -> ClientBuilder {
    Client::builder(connect_string).connection_timeout(PATIENCE)
}

pub(crate) async fn connect(connect_string: impl AsRef<str>) -> Client {
    builder(connect_string).connect().await.unwrap()
}

pub(crate) fn path(text: &str) -> ZPath {
    text.parse().unwrap()
}

pub(crate) fn persistent(path: &str) -> NewNode {
    NewNode::new(path, CreateMode::Persistent).unwrap()
}

pub(crate) fn ephemeral(path: &str) -> NewNode {
    NewNode::new(path, CreateMode::Ephemeral).unwrap()
}

pub(crate) fn any_path() -> impl Strategy<Value = ZPath> {
    let names = prop::collection::vec(prop::sample::select(&["a", "ab", "...", "é 中"][..]), 0..4);
    names.prop_map(|names| path(&format!("/{}", names.join("/"))))
}

pub(crate) const SAME_SESSION: ConnectionState =
    ConnectionState::Reconnected(Continuity::SameSession);
pub(crate) const NEW_SESSION: ConnectionState =
    ConnectionState::Reconnected(Continuity::NewSession);

/// A client behind a proxy and another beside it, both with a new node as their chroot.
pub(crate) struct Rig<'a> {
    pub(crate) zk: &'a ZooKeeper,
    pub(crate) chroot: ZPath,
    pub(crate) client: Client,
    /// The client's first session.
    pub(crate) session: Session,
    pub(crate) other: Session,
    _other_client: Client,
    pub(crate) proxy: Proxy,
}

impl<'a> Rig<'a> {
    pub(crate) async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    pub(crate) async fn with(settings: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Self {
        Self::on(ZooKeeper::shared().await, settings).await
    }

    pub(crate) async fn on(
        zk: &'a ZooKeeper,
        settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Self {
        let (chroot, proxy) = (path(&zk.unique_path()), zk.proxy());
        let _other_client = connect(zk.connect_string()).await;
        _other_client.session().create(persistent(&chroot)).await.unwrap();
        let other = _other_client.session().with_namespace(&chroot);
        let builder = builder(format!("{}{chroot}", proxy.address()));
        let client = settings(builder).connect().await.unwrap();
        Self { zk, chroot, session: client.session(), client, other, _other_client, proxy }
    }

    /// Breaks the connection, and lets the client back in after `outage`.
    pub(crate) async fn during_outage<T>(&self, outage: impl IntoFuture<Output = T>) -> T {
        let mut states = self.client.connection_states();
        self.proxy.sever();
        reach(&mut states, ConnectionState::Suspended).await;
        let output = outage.await;
        self.proxy.accept();
        self.client.wait_until_connected(PATIENCE).await.unwrap();
        output
    }

    /// Makes the client count on `timeout` for the rest of its session. The server goes on with
    /// the long one, so the session does not expire because the machine is busy.
    pub(crate) async fn shorten_timeout(&self, timeout: Duration) {
        let _granted = grant_timeout(&self.proxy, timeout);
        self.during_outage(async {}).await;
    }

    /// Has the server end the client's session, and waits for the next.
    pub(crate) async fn expire(&self) {
        let session = self.client.session();
        let (id, password) = (session.id().unwrap(), session.password().unwrap());
        self.during_outage(self.zk.expire_session(id.0, &password)).await;
    }
}

/// Changes the timeout in every answer to a handshake that grants one.
pub(crate) fn grant_timeout(proxy: &Proxy, timeout: Duration) -> Rule {
    let grants = Match::reply(Op::Connect).when(|frame| frame.body[4..8] != [0; 4]);
    let millis = (timeout.as_millis() as u32).to_be_bytes();
    proxy.on(grants).always().rewrite(move |body| body[4..8].copy_from_slice(&millis))
}

/// Requires these to be the next states.
pub(crate) async fn expect_states(
    states: &mut Listener<ConnectionState>,
    expected: &[ConnectionState],
) {
    for state in expected {
        assert_eq!(within("the state changes", states.next()).await, Some(Ok(*state)));
    }
}

/// Skips the states before `wanted`.
pub(crate) async fn reach(states: &mut Listener<ConnectionState>, wanted: ConnectionState) {
    let reached = states.any(async |state| state == Ok(wanted));
    assert!(within(&format!("the state is {wanted:?}"), reached).await);
}

pub(crate) async fn failure<T>(call: impl IntoFuture<Output = Result<T>>) -> Error {
    within("the call ends", call).await.map(drop).expect_err("the call succeeded")
}

pub(crate) fn verdict(error: &Error) -> (ErrorKind, Outcome) {
    (error.kind(), error.outcome())
}

/// Writes all that this thread logs to `file`, until the result is dropped.
pub(crate) fn log_to(file: File) -> impl Sized {
    // With a single subscriber, `tracing` lets other threads switch its events off.
    let second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
    (tracing::subscriber::set_default(logger.with_writer(Arc::new(file)).finish()), second)
}
