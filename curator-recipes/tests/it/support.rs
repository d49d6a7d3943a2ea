//! What the tests of all recipes share.

use curator_recipes::Curator;
use curator_test::{Match, Op, Proxy, ZooKeeper, eventually};

/// One test's own namespace on the shared server.
pub(crate) struct Site {
    pub(crate) server: &'static ZooKeeper,
    pub(crate) namespace: String,
}

impl Site {
    pub(crate) async fn new() -> Self {
        let server = ZooKeeper::shared().await;
        Self { server, namespace: server.unique_path() }
    }

    /// A client with a session of its own.
    pub(crate) async fn client(&self) -> Curator {
        self.client_at(self.server.connect_string()).await
    }

    /// A client behind a fault proxy of its own.
    pub(crate) async fn proxied_client(&self) -> (Curator, Proxy) {
        let proxy = self.server.proxy();
        (self.client_at(proxy.connect_string()).await, proxy)
    }

    async fn client_at(&self, address: String) -> Curator {
        Curator::builder(address).namespace(&self.namespace).connect().await.unwrap()
    }

    /// Ends the client's present session on the server.
    pub(crate) async fn expire(&self, zk: &Curator) {
        let session = zk.session();
        self.server.expire_session(session.id().unwrap().0, &session.password().unwrap()).await;
    }

    /// Waits until the server holds no watch within the namespace.
    pub(crate) async fn assert_no_watches(&self) {
        let is_clean = async || self.server.watches_under(&self.namespace).await.is_empty();
        eventually("no watch is left", is_clean).await;
    }
}

/// Moves tokio's clock on by half a session timeout, as if the client had been idle for that long.
/// Returns when the server has answered whatever the client's timers have sent.
pub(crate) async fn skip_a_pause(zk: &Curator) {
    tokio::time::pause();
    tokio::time::advance(zk.session().timeout().unwrap() / 2).await;
    tokio::time::resume();
    zk.exists("/").await.unwrap();
}

/// Runs `wait` with tokio's clock jumping from timer to timer, so that a timeout takes no real time.
pub(crate) async fn on_simulated_time<F: IntoFuture>(wait: F) -> F::Output {
    tokio::time::pause();
    let output = wait.await;
    tokio::time::resume();
    output
}

/// Picks the reply to a transaction that committed and has `part` in one of its paths.
pub(crate) fn commit_to(part: &str) -> Match {
    // The first result follows a header of 16 bytes. Its type is -1 if the transaction failed.
    Match::reply(Op::Multi).path_contains(part).when(|frame| frame.body[16..20] != [0xff; 4])
}

/// Runs `future`, and drops it in place of its poll number `polls`, counted from 0. Each poll but
/// the first follows a wake-up, so rising numbers cancel it at one await after another.
pub(crate) async fn drop_at<F: IntoFuture>(polls: usize, future: F) -> Option<F::Output> {
    let (mut future, mut left) = (std::pin::pin!(future.into_future()), polls);
    std::future::poll_fn(|cx| {
        let Some(fewer) = left.checked_sub(1) else { return None.into() };
        left = fewer;
        future.as_mut().poll(cx).map(Some)
    })
    .await
}
