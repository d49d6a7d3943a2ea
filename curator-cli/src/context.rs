//! What a command works with: the options, the servers, the output and the user.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use curator_recipes::{Curator, CuratorBuilder};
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
        let hosts = self.options.connect.as_deref().ok_or_else(|| {
            Failure::usage("no servers: give --connect HOSTS or set CURATOR_CONNECT")
        })?;
        self.in_namespace(&self.connect(hosts).await?)
    }

    pub(crate) fn in_namespace(&self, zk: &Curator) -> Result<Curator> {
        Ok(zk.with_namespace(self.options.namespace.as_deref().unwrap_or_default())?)
    }

    /// Connects to `hosts`, with no namespace.
    pub(crate) async fn connect(&self, hosts: &str) -> Result<Curator> {
        let zk = self.zookeeper_builder(hosts)?.connect().await?;
        self.sessions.lock().push(zk.clone());
        Ok(zk)
    }

    /// A client of `hosts` with the timeouts and the credentials of the command line.
    pub(crate) fn zookeeper_builder(&self, hosts: &str) -> Result<CuratorBuilder> {
        let builder = Curator::builder(hosts)
            .session_timeout(self.options.session_timeout)
            .connection_timeout(self.options.connect_timeout);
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
        Ok(LedgerClient::builder())
    }

    /// Connects to the cluster of `--ledger-uri`.
    pub(crate) async fn ledgers(&self) -> Result<LedgerClient> {
        let (uri, builder) = (self.ledger_uri()?, self.ledger_builder()?);
        Ok(builder.build(&self.connect(&uri.hosts).await?, &uri.root).await?)
    }

    /// Whether there is somebody to ask.
    pub(crate) fn is_attended(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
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
        let sessions = std::mem::take(&mut *self.sessions.lock());
        join_all(sessions.iter().map(Curator::close)).await;
    }
}
