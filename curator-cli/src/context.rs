//! What a command works with: the options, the servers, the output and the user.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use curator_recipes::{Curator, CuratorBuilder, ZPath};
use futures::future::join_all;
use ledger_client::{LedgerClient, LedgerClientBuilder, MetadataUri};
use parking_lot::Mutex;

use crate::escape;
use crate::failure::{Exit, Failure, Result};
use crate::options::Options;
use crate::output::Output;
use crate::signals::Signals;

pub(crate) struct Context {
    pub(crate) options: Options,
    pub(crate) out: Output,
    pub(crate) signals: Signals,
    /// Closed on every exit, so that no ephemeral node waits for a timeout.
    sessions: Mutex<Vec<Curator>>,
}

impl Context {
    pub(crate) fn new(options: Options) -> Self {
        let out = Output::new(options.json);
        Self { options, out, signals: Signals::default(), sessions: Mutex::default() }
    }

    /// Connects to the servers of `--connect`, within `--namespace`.
    pub(crate) async fn zookeeper(&self) -> Result<Curator> {
        self.zookeeper_with(|builder| builder).await
    }

    /// As [`zookeeper`](Self::zookeeper), with further settings.
    pub(crate) async fn zookeeper_with(
        &self,
        adjust: impl FnOnce(CuratorBuilder) -> CuratorBuilder,
    ) -> Result<Curator> {
        let hosts = self.options.connect.as_deref().ok_or_else(|| {
            Failure::usage("no servers: give --connect HOSTS or set CURATOR_CONNECT")
        })?;
        let namespace = self.namespace()?;
        Ok(self.open(adjust(self.zookeeper_builder(hosts)?)).await?.with_namespace(&namespace)?)
    }

    pub(crate) fn namespace(&self) -> Result<ZPath> {
        Ok(ZPath::from_setting(self.options.namespace.as_deref().unwrap_or_default())?)
    }

    /// Connects to `hosts`, with no namespace.
    pub(crate) async fn connect(&self, hosts: &str) -> Result<Curator> {
        self.open(self.zookeeper_builder(hosts)?).await
    }

    async fn open(&self, builder: CuratorBuilder) -> Result<Curator> {
        let zk = builder.connect().await?;
        self.sessions.lock().push(zk.clone());
        // The script's previous command may have written through another server.
        zk.sync("/").await?;
        Ok(zk)
    }

    /// A client of `hosts` with the timeouts and the credentials of the command line.
    pub(crate) fn zookeeper_builder(&self, hosts: &str) -> Result<CuratorBuilder> {
        let builder = Curator::builder(hosts)
            .session_timeout(self.options.session_timeout)
            .connection_timeout(self.options.connection_timeout);
        self.options.security.for_zookeeper(builder)
    }

    pub(crate) fn ledger_uri(&self) -> Result<MetadataUri> {
        let uri = self.options.ledger_uri.as_deref().ok_or_else(|| {
            Failure::usage("no cluster: give --ledger-uri URI or set CURATOR_LEDGER_URI")
        })?;
        Ok(uri.parse()?)
    }

    /// A client of bookies with the credentials of the command line.
    pub(crate) fn ledger_builder(&self) -> Result<LedgerClientBuilder> {
        self.options.security.for_bookies(LedgerClient::builder())
    }

    /// Connects to the cluster of `--ledger-uri`.
    pub(crate) async fn ledgers(&self) -> Result<LedgerClient> {
        let (uri, builder) = (self.ledger_uri()?, self.ledger_builder()?);
        Ok(builder.build_for(&self.connect(&uri.hosts).await?, &uri).await?)
    }

    /// Whether there is somebody to ask.
    fn is_attended(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// How many things may be destroyed with no question. A script cannot answer, so it gets more.
    pub(crate) fn few(&self) -> usize {
        if self.is_attended() { 100 } else { 1000 }
    }

    /// Goes on only with `--yes`, or if the user agrees to `act`, such as "delete 5 ledgers".
    pub(crate) fn confirm(&self, act: impl Display) -> Result {
        if self.options.yes {
            return Ok(());
        }
        if !self.is_attended() {
            let message =
                format!("this would {act}; there is no terminal to ask on, so give --yes");
            return Err(Failure::new(Exit::NotConfirmed, message));
        }
        write!(
            io::stderr(),
            "This will {}. Go on? [y/N] ",
            escape::line(act.to_string().as_bytes())
        )?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Failure::new(Exit::NotConfirmed, "nothing was changed")),
        }
    }

    pub(crate) async fn close(&self) {
        self.out.clear_progress();
        let sessions = std::mem::take(&mut *self.sessions.lock());
        join_all(sessions.iter().map(Curator::close)).await;
    }
}
