//! The ensembles that tests share.

use curator_recipes::Curator;
use curator_test::{Server, ZooKeeper, ZooKeeperBuilder};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

/// One test's turn on a shared ensemble.
pub(crate) struct Turn {
    pub(crate) servers: MutexGuard<'static, ZooKeeper>,
    pub(crate) namespace: String,
}

impl Turn {
    /// Servers that grant sessions of 5 s, and that answer for 8 s once they are cut off.
    pub(crate) async fn with_short_sessions() -> Self {
        static SERVERS: OnceCell<Mutex<ZooKeeper>> = OnceCell::const_new();
        let builder = ZooKeeper::builder().proxied_links().sync_limit(32);
        let turn = Self::on(&SERVERS, builder.property("maxSessionTimeout", 5000)).await;
        turn.servers.heal();
        turn.servers.ready().await;
        turn
    }

    /// Servers whose leader answers for minutes once it is cut off.
    pub(crate) async fn with_patient_leader() -> Self {
        static SERVERS: OnceCell<Mutex<ZooKeeper>> = OnceCell::const_new();
        Self::on(&SERVERS, ZooKeeper::builder().proxied_links().sync_limit(1000)).await
    }

    /// Servers that grant the client's default of a minute, so that no lease lapses by chance.
    pub(crate) async fn with_long_sessions() -> Self {
        static SERVERS: OnceCell<Mutex<ZooKeeper>> = OnceCell::const_new();
        Self::on(&SERVERS, ZooKeeper::builder()).await
    }

    async fn on(cell: &'static OnceCell<Mutex<ZooKeeper>>, builder: ZooKeeperBuilder) -> Self {
        let start = async || Mutex::new(builder.servers(3).start().await);
        let servers = cell.get_or_init(start).await.lock().await;
        Self { namespace: servers.unique_path(), servers }
    }

    pub(crate) async fn client(&self, connect_string: String) -> Curator {
        Curator::builder(connect_string).namespace(&self.namespace).connect().await.unwrap()
    }

    pub(crate) async fn client_avoiding(&self, avoided: Server<'_>) -> Curator {
        let others = self.servers.servers().filter(|server| *server != avoided);
        self.client(others.map(Server::connect_string).collect::<Vec<_>>().join(",")).await
    }
}
