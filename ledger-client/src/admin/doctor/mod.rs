//! Finding out what is wrong with an ensemble and the cluster on it.

mod advice;
mod cookies;
mod finding;
mod ledgers;
mod roots;
mod servers;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use curator_framework::{ConnectString, Curator, CuratorBuilder, ServerAddress};
use futures::FutureExt;
use futures::future::{BoxFuture, join, join_all};

use self::cookies::Roster;
pub use self::finding::{Finding, Severity};
use super::progress::Observer;
use super::{Admin, AdminError, BookieState, CookieSource, Progress};
use crate::{BookieId, Error, LedgerClientBuilder, MetadataUri, Quorum, Result};

/// Examines ZooKeeper servers, a BookKeeper cluster and cookie files, in any combination. It
/// changes nothing. Await it, or call [`run`](Self::run) to keep it for another run.
///
/// ```no_run
/// # async fn example() -> ledger_client::Result<()> {
/// let doctor = ledger_client::admin::Doctor::new().ledger_uri("zk://zk1;zk2;zk3/ledgers");
/// for finding in doctor.run().await?.findings {
///     println!("{}: {finding}\n{}", finding.severity(), finding.advice());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a doctor does nothing unless awaited or `run`"]
pub struct Doctor {
    connect_string: Option<String>,
    ledger_uri: Option<String>,
    cookie_files: Vec<PathBuf>,
    bookie: Option<BookieId>,
    checks_ledgers: bool,
    observer: Observer,
    ensemble_size: usize,
    timeout: Duration,
    client: LedgerClientBuilder,
}

/// What a [`Doctor`] saw.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Diagnosis {
    /// What is wrong, causes before their effects.
    pub findings: Vec<Finding>,
    /// What was found in order, in plain words.
    pub passed: Vec<String>,
}

impl Diagnosis {
    /// The severity of the worst finding, or `None` if nothing is wrong.
    pub fn severity(&self) -> Option<Severity> {
        self.findings.iter().map(Finding::severity).max()
    }
}

type ClusterAddress = (MetadataUri, ConnectString);
type Servers = BTreeMap<ServerAddress, Result<Curator, Finding>>;

impl Default for Doctor {
    fn default() -> Self {
        Self {
            connect_string: None,
            ledger_uri: None,
            cookie_files: Vec::new(),
            bookie: None,
            checks_ledgers: true,
            observer: Observer::default(),
            ensemble_size: Quorum::default().ensemble_size(),
            timeout: Duration::from_secs(5),
            client: LedgerClientBuilder::default(),
        }
    }
}

impl Doctor {
    /// A doctor with nothing to examine yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Examines these ZooKeeper servers.
    pub fn connect_string(self, servers: impl Into<String>) -> Self {
        Self { connect_string: Some(servers.into()), ..self }
    }

    /// Examines this cluster, and the ZooKeeper servers that the URI names.
    pub fn ledger_uri(self, uri: impl Into<String>) -> Self {
        Self { ledger_uri: Some(uri.into()), ..self }
    }

    /// Also examines one of a bookie's directories, or a cookie file, by the rules that a
    /// bookie applies when it starts. The other directories that the cookie names
    /// are examined with it.
    pub fn cookie_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.cookie_files.push(path.into());
        self
    }

    /// The bookie that is meant to start on those directories. Without this, the doctor takes the
    /// bookie's id from their cookies. It then cannot notice that all the disks belong to another
    /// bookie with the same paths.
    pub fn bookie(self, bookie: BookieId) -> Self {
        Self { bookie: Some(bookie), ..self }
    }

    /// Leaves out the checks of copies and of ACLs, which take a few requests for each ledger.
    pub fn skip_ledgers(self) -> Self {
        Self { checks_ledgers: false, ..self }
    }

    /// Has the check of copies report to `observe`, which must not block.
    pub fn on_progress(self, observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Observer::new(observe), ..self }
    }

    /// How many writable bookies a ledger needs. The default is 3.
    pub fn ensemble_size(self, ensemble_size: usize) -> Self {
        Self { ensemble_size, ..self }
    }

    /// How long to wait for each answer. Servers are tried concurrently. The default is 5 s.
    pub fn request_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The settings for talking to bookies, to add credentials or TLS.
    pub fn client(self, client: LedgerClientBuilder) -> Self {
        Self { client, ..self }
    }

    /// Runs all checks that the given addresses and the state of the servers allow.
    ///
    /// # Errors
    ///
    /// Only for the doctor's own settings: a malformed address or timeout, or nothing to examine.
    pub async fn run(&self) -> Result<Diagnosis> {
        self.run_with(|server| Ok(Curator::builder(server))).await
    }

    /// Like [`run`](Self::run), where `session` adds credentials or TLS to the client of each
    /// ZooKeeper server. Its error ends the run.
    pub async fn run_with<E: From<Error>>(
        &self,
        session: impl Fn(&str) -> Result<CuratorBuilder, E>,
    ) -> Result<Diagnosis, E> {
        let (own, cluster) = self.addresses()?;
        let lists = own.iter().chain(cluster.iter().map(|(_, hosts)| hosts));
        let mut builders = BTreeMap::new();
        for server in lists.flat_map(ConnectString::servers) {
            builders.insert(server.clone(), session(&server.to_string())?);
        }
        Ok(self.examine(own, cluster, builders).await?)
    }

    fn addresses(&self) -> Result<(Option<ConnectString>, Option<ClusterAddress>)> {
        let uri = self.ledger_uri.as_deref().map(str::parse::<MetadataUri>).transpose()?;
        let own = self.connect_string.as_deref().map(str::parse::<ConnectString>).transpose()?;
        let clusters = uri.as_ref().map(|uri| uri.hosts.parse::<ConnectString>()).transpose()?;
        if own.is_none() && uri.is_none() && self.cookie_files.is_empty() {
            let problem =
                "nothing to examine: give a connect string, a ledger URI or a cookie file";
            return Err(Error::InvalidArgument(problem.into()));
        }
        if !(Duration::from_millis(1)..=Duration::from_hours(24)).contains(&self.timeout) {
            return Err(Error::InvalidArgument(
                "the timeout must be between 1 ms and a day".into(),
            ));
        }
        Ok((own, uri.zip(clusters)))
    }

    async fn examine(
        &self,
        own: Option<ConnectString>,
        cluster: Option<ClusterAddress>,
        builders: BTreeMap<ServerAddress, CuratorBuilder>,
    ) -> Result<Diagnosis> {
        let mut diagnosis = Diagnosis::default();
        let servers = self.try_servers(builders, &mut diagnosis).await;
        if let Some(own) = &own
            && let Some(zk) = diagnosis.judge_ensemble(own, &servers)
        {
            diagnosis.check_chroot(zk, own.chroot().as_str()).await;
        }
        let mut roster = None;
        if let Some((uri, hosts)) = cluster
            && let Some(zk) = diagnosis.judge_ensemble(&hosts, &servers)
        {
            match self.check_cluster(zk, &uri, &mut roster, &mut diagnosis).await {
                Ok(()) => {}
                Err(Error::Unformatted { root }) => {
                    let others = roots::find(zk).await.unwrap_or_default();
                    diagnosis.findings.push(Finding::Unformatted { root, others })
                }
                Err(error) => diagnosis.failed(format!("the cluster at {}", uri.root), &error),
            }
        }
        let closing: Vec<_> = servers.values().flatten().map(Curator::close).collect();
        join_all(closing).await;
        let (paths, bookie) = (self.cookie_files.clone(), self.bookie.clone());
        let judge = move || {
            diagnosis.judge_disks(&paths, bookie.as_ref(), roster.as_ref());
            diagnosis
        };
        tokio::task::spawn_blocking(judge).await.map_err(|_| Error::Shutdown)
    }

    async fn try_servers(
        &self,
        builders: BTreeMap<ServerAddress, CuratorBuilder>,
        diagnosis: &mut Diagnosis,
    ) -> Servers {
        let (addresses, mut attempts) = (Vec::from_iter(builders.keys().cloned()), Vec::new());
        for (server, builder) in builders {
            attempts.push(servers::try_server(server, builder, self.timeout));
        }
        let outcomes = join_all(attempts).await;
        let servers: Servers = addresses.into_iter().zip(outcomes).collect();
        for (server, outcome) in &servers {
            match outcome {
                Ok(_) => diagnosis.passed.push(format!("ZooKeeper server {server} takes writes")),
                Err(finding) => diagnosis.findings.push(finding.clone()),
            }
        }
        servers
    }

    async fn check_cluster(
        &self,
        zk: &Curator,
        uri: &MetadataUri,
        roster: &mut Option<Roster>,
        diagnosis: &mut Diagnosis,
    ) -> Result<()> {
        let client = self.client.clone().request_timeout(self.timeout).build(zk, &uri.root).await?;
        let (admin, found) =
            (Admin { observer: self.observer.clone(), ..client.admin() }, client.layout());
        let instance_id = admin.root().instance_id().await?;
        diagnosis.passed.push(format!("{} is a formatted BookKeeper root", uri.root));
        if let Some(named) = uri.layout.filter(|named| *named != found) {
            diagnosis.findings.push(Finding::LayoutMismatch { named, found });
        }
        *roster = Some(self.check_bookies(&admin, instance_id, diagnosis).await?);
        let info = admin.info().await?;
        diagnosis.findings.extend(match (info.is_autorecovery_enabled, info.auditor) {
            (false, _) => Some(Finding::AutoRecoveryDisabled),
            (true, None) => Some(Finding::NoAuditor),
            (true, Some(_)) => None,
        });
        diagnosis.findings.extend(info.is_under_replicated.then_some(Finding::UnderReplicated));
        if self.checks_ledgers {
            let mut of_access = Diagnosis::default();
            let (copies, access) =
                join(diagnosis.check_copies(&admin), of_access.check_access(&admin)).await;
            diagnosis.findings.extend(of_access.findings);
            diagnosis.passed.extend(of_access.passed);
            copies.and(access)?;
        }
        Ok(())
    }

    async fn check_bookies(
        &self,
        admin: &Admin,
        instance_id: Option<String>,
        diagnosis: &mut Diagnosis,
    ) -> Result<Roster> {
        let (bookies, mut disks) = (admin.bookies().await?, admin.disks().await?);
        let (mut roster, mut writable) = (Roster { instance_id, ..Roster::default() }, 0);
        let cookies = join_all(bookies.iter().map(|known| admin.cookie(&known.id))).await;
        for (known, cookie) in bookies.into_iter().zip(cookies) {
            let (state, bookie) = (known.state(), known.id);
            match cookie {
                Ok(cookie) => {
                    diagnosis.judge_registered(&bookie, &cookie, &roster);
                    roster.cookies.insert(bookie.clone(), cookie);
                }
                Err(Error::Admin(AdminError::NoCookie { .. })) => {
                    diagnosis.add(Finding::CookieDeleted { bookie: bookie.clone() });
                }
                Err(error @ Error::Admin(_)) => {
                    let (place, cause) = (CookieSource::ZooKeeper, error.to_string());
                    diagnosis.add(Finding::CookieUnreadable { place, cause });
                }
                Err(error) => return Err(error),
            }
            roster.running.extend((state != BookieState::Stopped).then(|| bookie.clone()));
            diagnosis.findings.push(match (state, disks.remove(&bookie)) {
                (BookieState::Stopped, _) | (_, None) => Finding::BookieStopped { bookie },
                (_, Some(Err(cause))) => Finding::BookieUnreachable { bookie, cause },
                (BookieState::ReadOnly, _) => Finding::BookieReadOnly { bookie },
                (BookieState::Writable, _) => {
                    writable += 1;
                    continue;
                }
            });
        }
        if writable < self.ensemble_size {
            diagnosis
                .findings
                .push(Finding::TooFewBookies { needed: self.ensemble_size, writable });
        } else {
            diagnosis.passed.push(format!("enough bookies are writable and answer: {writable}"));
        }
        Ok(roster)
    }
}

impl Diagnosis {
    /// Returns a session on a listed server that works. If none works, it adds a finding about the
    /// whole ensemble.
    fn judge_ensemble<'a>(
        &mut self,
        list: &ConnectString,
        tried: &'a Servers,
    ) -> Option<&'a Curator> {
        let outcomes = tried.iter().filter(|(server, _)| list.servers().contains(server));
        let (mut names, mut running) = (Vec::new(), 0);
        for (server, outcome) in outcomes {
            names.push(server.to_string());
            match outcome {
                Ok(zk) => return Some(zk),
                Err(Finding::ServerNotServing { .. } | Finding::ServerReadOnly { .. }) => {
                    running += 1
                }
                Err(_) => {}
            }
        }
        let (servers, listed) = (names.join(","), names.len());
        let finding = match running {
            0 => Finding::NoServer { servers },
            _ => Finding::NoQuorum { servers, running, listed },
        };
        self.add(finding);
        None
    }

    fn add(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    async fn check_chroot(&mut self, zk: &Curator, path: &str) {
        match zk.exists(path).await {
            Ok(None) => self.findings.push(Finding::ChrootMissing { path: path.into() }),
            // `NoAuth` means that the node exists, which is all that this checks.
            Err(error) if error.kind() != curator_framework::ErrorKind::NoAuth => {
                self.failed(format!("the chroot {path}"), &error.into());
            }
            Ok(Some(_)) | Err(_) => {}
        }
    }

    fn failed(&mut self, subject: String, error: &Error) {
        self.findings.push(Finding::CheckFailed { subject, cause: error.to_string() });
    }
}

impl IntoFuture for Doctor {
    type Output = Result<Diagnosis>;
    type IntoFuture = BoxFuture<'static, Result<Diagnosis>>;

    fn into_future(self) -> Self::IntoFuture {
        async move { self.run().await }.boxed()
    }
}

impl fmt::Debug for Doctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The addresses are not parsed yet, and a mistaken one can hold a password.
        f.debug_struct("Doctor").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
