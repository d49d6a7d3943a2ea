use std::convert::Infallible;
use std::time::Duration;

use curator_client::{Client, CreateMode, ErrorKind, NewNode, Session, ZPath, unless};
use prost::Message;
use tokio::time::sleep;

use super::BookieServer;
use crate::metadata::Metadata;

type Result<T> = curator_client::Result<T>;

/// The pause before a bookie asks ZooKeeper again after a failure.
const RETRY: Duration = Duration::from_millis(200);

/// What a bookie does in ZooKeeper: it checks its cookie, registers, and looks for deleted ledgers.
#[derive(Debug, Clone)]
pub(crate) struct Membership {
    pub(crate) metadata: Metadata,
    pub(crate) id: String,
    /// Where clients are told to connect.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) session_timeout: Duration,
    /// How often the bookie looks for ledgers that were deleted.
    pub(crate) collect_every: Duration,
}

#[derive(Message)]
struct ServiceInfo {
    #[prost(message, repeated, tag = "6")]
    endpoints: Vec<Endpoint>,
}

#[derive(Message)]
struct Endpoint {
    #[prost(string, required, tag = "1")]
    id: String,
    #[prost(int32, required, tag = "2")]
    port: i32,
    #[prost(string, required, tag = "3")]
    host: String,
    #[prost(string, required, tag = "4")]
    protocol: String,
}

impl Membership {
    /// Checks the cookie and registers, and then calls `ready`. From there on it registers again
    /// with each new session, and frees the ledgers that were deleted.
    ///
    /// It keeps trying through outages of ZooKeeper. It returns only if the bookie cannot run, with
    /// the reason.
    pub(crate) async fn run(&self, server: &BookieServer, ready: impl FnOnce()) -> String {
        let servers: Vec<_> = self.metadata.servers.iter().map(ToString::to_string).collect();
        let builder = Client::builder(servers.join(",")).session_timeout(self.session_timeout);
        let client = match builder.start() {
            Ok(client) => client,
            Err(error) => return error.to_string(),
        };
        let joined = async {
            retry_outages(&client, |session| self.check_cookie(session, server)).await??;
            retry_outages(&client, |session| self.register(session, server)).await
        };
        let mut session = match joined.await {
            Ok(session) => session,
            Err(problem) => return problem,
        };
        ready();
        loop {
            tokio::select! {
                biased;
                _ = session.ended() => {}
                never = self.collect(&session, server) => match never {},
            }
            match retry_outages(&client, |session| self.register(session, server)).await {
                Ok(next) => session = next,
                Err(problem) => return problem,
            }
        }
    }

    /// A cookie is a record of a bookie's identity, kept both on its disks and in ZooKeeper. The
    /// two must be equal. Otherwise a bookie with empty disks could take the name of a bookie that
    /// held entries, and tell readers that those do not exist.
    async fn check_cookie(
        &self,
        session: Session,
        server: &BookieServer,
    ) -> Result<std::result::Result<(), String>> {
        let Self { metadata: Metadata { root, .. }, id, .. } = self;
        let instance = session.get(&ZPath::new(format!("{root}/INSTANCEID"))?).await?.data;
        let expected = format!(
            "5\nbookieHost: \"{id}\"\njournalDir: \"/memory/journal\"\n\
             ledgerDirs: \"1\\t/memory/ledgers\"\ninstanceId: \"{}\"\n",
            String::from_utf8_lossy(&instance)
        );
        let path = format!("{root}/cookies/{id}");
        let stored = unless(ErrorKind::NoNode, session.get(&ZPath::new(&path)?).await)?;
        let own = server.cookie().clone();
        let problem = match (own, stored) {
            (Some(own), _) if own != expected => "its disks belong to another bookie or cluster",
            (None, Some(_)) => "its disks are empty, but ZooKeeper has a cookie for it",
            (_, Some(stored)) if stored.data != expected => "ZooKeeper has another cookie for it",
            (_, Some(_)) => return Ok(Ok(())),
            (_, None) => {
                *server.cookie() = Some(expected.clone());
                let folder = NewNode::new(format!("{root}/cookies"), CreateMode::Persistent)?;
                unless(ErrorKind::NodeExists, session.create(folder).await)?;
                let mut cookie = NewNode::new(&path, CreateMode::Persistent)?;
                cookie.data = expected.into();
                return session.create(cookie).await.map(|_| Ok(()));
            }
        };
        Ok(Err(format!("invalid cookie: {problem}")))
    }

    /// Registers the bookie, and returns the session that owns the registration. If the
    /// registration of an earlier run is still there, it first waits for that to expire.
    async fn register(&self, session: Session, server: &BookieServer) -> Result<Session> {
        let [writable, read_only] = self.metadata.registrations(&self.id);
        let path = if server.behaviour().read_only { read_only } else { writable };
        let endpoint = Endpoint {
            id: "bookie".into(),
            port: self.port.into(),
            host: self.host.clone(),
            protocol: "bookie-rpc".into(),
        };
        let mut node = NewNode::new(&path, CreateMode::Ephemeral)?;
        node.data = ServiceInfo { endpoints: vec![endpoint] }.encode_to_vec().into();
        while unless(ErrorKind::NodeExists, session.create(node.clone()).await)?.is_none() {
            match session.exists_watched(node.path()).await? {
                (Some(stat), _) if stat.ephemeral_owner == session.id() => break,
                (Some(_), change) => _ = change.await,
                (None, _) => {}
            }
        }
        Ok(session)
    }

    async fn collect(&self, session: &Session, server: &BookieServer) -> Infallible {
        loop {
            sleep(self.collect_every).await;
            // After a failure the next round tries again.
            _ = self.collect_once(session, server).await;
        }
    }

    async fn collect_once(&self, session: &Session, server: &BookieServer) -> Result<()> {
        let ledgers: Vec<_> = server.store().ledgers().collect();
        // A ZooKeeper server that lags may not have a new ledger's node yet, so that the ledger
        // would look deleted. This makes the server catch up first.
        session.barrier().await?;
        for ledger in ledgers {
            if session.exists(&ZPath::new(self.metadata.ledger_path(ledger))?).await?.is_none() {
                server.store().collect(ledger);
            }
        }
        Ok(())
    }
}

/// Repeats `step` on the client's current session for as long as it fails through an outage.
async fn retry_outages<T, F: Future<Output = Result<T>>>(
    client: &Client,
    step: impl Fn(Session) -> F,
) -> std::result::Result<T, String> {
    loop {
        match step(client.session()).await {
            Err(error) if error.kind().is_outage() => sleep(RETRY).await,
            outcome => return outcome.map_err(|error| error.to_string()),
        }
    }
}
