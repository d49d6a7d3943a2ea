//! What a command works with: the options, the servers, the output and the user.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use curator_recipes::{Curator, CuratorBuilder, ZPath};
use futures::future::join_all;
use ledger_client::{LedgerClient, LedgerClientBuilder, MetadataUri};
use parking_lot::Mutex;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

use crate::escape;
use crate::failure::{Exit, Failure, Result};
use crate::options::Options;
use crate::output::Output;
use crate::signals::Signals;

pub(crate) struct Context {
    pub(crate) options: Options,
    pub(crate) out: Output,
    pub(crate) signals: Arc<Signals>,
    pub(crate) origin: Origin,
    /// Whether the arguments included `--`. If so, data that starts with a dash is taken literally.
    pub(crate) has_double_dash: bool,
    resources: Arc<Resources>,
}

/// Where a command comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Arguments,
    /// The command was typed into the shell on a terminal.
    Prompt,
    /// The shell read the command from a script on stdin.
    Script,
}

/// What must be cleaned up at exit. All the commands of one shell share it.
#[derive(Default)]
struct Resources {
    /// Every open client. If later commands may reuse a client, its connect string is stored with
    /// it. All are closed at exit, so that their ephemeral nodes are deleted at once instead of
    /// after the session timeout.
    sessions: Mutex<Vec<(Option<String>, Curator)>>,
    /// Whether a quorum sync has succeeded since the shell last read its input.
    has_synced: AtomicBool,
    /// The terminal's original modes, saved while the line editor is running.
    terminal_modes: Mutex<Option<Termios>>,
}

impl Context {
    pub(crate) fn new(options: Options) -> Self {
        Self {
            out: Output::new(options.json),
            options,
            signals: Arc::default(),
            origin: Origin::Arguments,
            has_double_dash: std::env::args_os().any(|argument| argument == "--"),
            resources: Arc::default(),
        }
    }

    /// The context of one line of the shell.
    pub(crate) fn for_line(&self, origin: Origin, options: Options, words: &[String]) -> Self {
        Self {
            out: Output::new(options.json),
            options,
            signals: self.signals.clone(),
            origin,
            has_double_dash: words.iter().any(|word| word == "--"),
            resources: self.resources.clone(),
        }
    }

    /// Connects to the servers of `--connect`, within `--namespace`.
    pub(crate) async fn zookeeper(&self) -> Result<Curator> {
        self.zookeeper_at(self.hosts()?).await
    }

    /// Connects to `hosts`, within `--namespace`.
    pub(crate) async fn zookeeper_at(&self, hosts: &str) -> Result<Curator> {
        let namespace = self.namespace()?;
        Ok(self.connect(hosts).await?.with_namespace(&namespace)?)
    }

    /// As [`zookeeper`](Self::zookeeper), but always opens a new session, with the settings of
    /// `adjust`. It does not sync, because it is used for locks, which read nothing before they
    /// have written.
    pub(crate) async fn zookeeper_with(
        &self,
        adjust: impl FnOnce(CuratorBuilder) -> CuratorBuilder,
    ) -> Result<Curator> {
        let (hosts, namespace) = (self.hosts()?, self.namespace()?);
        let zk = self.open(None, adjust(self.zookeeper_builder(hosts)?)).await?;
        Ok(zk.with_namespace(&namespace)?)
    }

    pub(crate) fn hosts(&self) -> Result<&str> {
        let missing = || Failure::usage("no servers: give --connect HOSTS or set CURATOR_CONNECT");
        self.options.connect.as_deref().ok_or_else(missing)
    }

    /// Fails if stdin holds the shell's next commands, which a command must not consume.
    pub(crate) fn claim_stdin(&self) -> Result {
        match self.origin {
            Origin::Script => Err(Failure::usage("stdin holds the script; give --file FILE")),
            Origin::Arguments | Origin::Prompt => Ok(()),
        }
    }

    /// Runs the line editor. If a signal ends the program meanwhile, [`close`](Self::close)
    /// restores the terminal's modes.
    pub(crate) async fn editing<F: Future>(&self, start: impl FnOnce() -> F) -> F::Output {
        *self.resources.terminal_modes.lock() = tcgetattr(io::stdin()).ok();
        let result = start().await;
        self.resources.terminal_modes.lock().take();
        result
    }

    pub(crate) fn namespace(&self) -> Result<ZPath> {
        Ok(ZPath::from_setting(self.options.namespace.as_deref().unwrap_or_default())?)
    }

    /// Connects to `hosts`, with no namespace.
    pub(crate) async fn connect(&self, hosts: &str) -> Result<Curator> {
        let zk = match self.open_client_of(hosts) {
            Some(zk) => zk,
            None => self.open(Some(hosts), self.zookeeper_builder(hosts)?).await?,
        };
        // The user's previous command may have written through another server, which our server may
        // not have heard of yet. A session always sees its own writes, so a shell with one session
        // needs only one sync for all the lines that it has read so far.
        let Resources { sessions, has_synced, .. } = &*self.resources;
        if !has_synced.load(Relaxed) || sessions.lock().len() > 1 {
            zk.sync("/").await?;
            has_synced.store(true, Relaxed);
        }
        Ok(zk)
    }

    /// Notes that the shell has read new input. Whoever sent that input may have written to ZooKeeper
    /// first, so the next command syncs again.
    pub(crate) fn note_new_input(&self) {
        self.resources.has_synced.store(false, Relaxed);
    }

    /// A client of `--connect`, without waiting for a connection. It may never get one, as when the
    /// servers have no quorum.
    pub(crate) fn unconnected(&self) -> Result<Curator> {
        let hosts = self.hosts()?;
        if let Some(zk) = self.open_client_of(hosts) {
            return Ok(zk);
        }
        let zk = self.zookeeper_builder(hosts)?.start()?;
        self.resources.sessions.lock().push((None, zk.clone()));
        Ok(zk)
    }

    fn open_client_of(&self, hosts: &str) -> Option<Curator> {
        let sessions = self.resources.sessions.lock();
        sessions.iter().find(|(key, _)| key.as_deref() == Some(hosts)).map(|(_, zk)| zk.clone())
    }

    async fn open(&self, key: Option<&str>, builder: CuratorBuilder) -> Result<Curator> {
        let zk = builder.connect().await?;
        self.resources.sessions.lock().push((key.map(String::from), zk.clone()));
        Ok(zk)
    }

    /// A client of `hosts` with the timeouts and the credentials of the command line.
    pub(crate) fn zookeeper_builder(&self, hosts: &str) -> Result<CuratorBuilder> {
        let builder = Curator::builder(hosts)
            .session_timeout(self.options.session_timeout)
            .connection_timeout(self.options.connection_timeout)
            .max_request_bytes(self.options.max_request_bytes);
        let builder = match self.options.max_reply_bytes {
            Some(limit) => builder.max_reply_bytes(limit),
            None => builder,
        };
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
        let builder = match self.options.max_frame_size {
            Some(bytes) => LedgerClient::builder().max_frame_size(bytes),
            None => LedgerClient::builder(),
        };
        self.options.security.for_bookies(builder)
    }

    /// Connects to the cluster of `--ledger-uri`.
    pub(crate) async fn ledgers(&self) -> Result<LedgerClient> {
        self.ledgers_at(&self.ledger_uri()?).await
    }

    pub(crate) async fn ledgers_at(&self, uri: &MetadataUri) -> Result<LedgerClient> {
        let builder = self.ledger_builder()?;
        Ok(builder.build_for(&self.connect(&uri.hosts).await?, uri).await?)
    }

    /// Whether a user at a terminal can answer a question.
    fn is_attended(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// How many nodes or records a command may destroy without asking for confirmation. The limit
    /// is higher for a script, which cannot answer.
    pub(crate) fn confirmation_threshold(&self) -> usize {
        if self.is_attended() { 100 } else { 1000 }
    }

    /// Succeeds only with `--yes`, or if the user agrees to `act`, such as "delete 5 ledgers".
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
        if let Some(modes) = self.resources.terminal_modes.lock().take() {
            _ = tcsetattr(io::stdin(), OptionalActions::Now, &modes);
        }
        let sessions = std::mem::take(&mut *self.resources.sessions.lock());
        join_all(sessions.iter().map(|(_, zk)| zk.close())).await;
    }
}
