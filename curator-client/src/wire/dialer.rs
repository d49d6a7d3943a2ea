//! Chooses which server to try next, and when.

use std::net::SocketAddr;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::handshake::{self, Failure, GrantedSession, Ready};
use super::tls_probe;
use crate::lease::heartbeat_interval;
use crate::link::Link;
use crate::retry::{ExponentialBackoff, RetryPolicy};
use crate::{Deadline, Error, ServerAddress, Zxid};

/// How long closing a session may take.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// No attempt gets less time than this, however short the session timeout.
const MIN_ATTEMPT: Duration = Duration::from_secs(1);

/// The session to resume has expired.
#[derive(Debug)]
pub(super) struct Expired;

/// Opens connections for one session.
///
/// It works in *rounds*. A round asks the ensemble provider for the servers, resolves their names,
/// and tries each address once, in random order. The address of the previous connection comes last.
/// Between rounds there is a growing pause.
pub(super) struct Dialer<'a> {
    link: &'a Link,
    /// The session to resume; `None` until a server has granted one.
    pub(super) session: Option<GrantedSession>,
    /// How many rounds have started since the last connection that did work or stayed up.
    pub(super) rounds: u32,
    /// Whether failed attempts are reported to the link. It is `false` for [`Self::unreported`].
    reports: bool,
    /// A server's refusal of the client in this round. It is reported only if no other server
    /// accepts the client.
    rejection: Option<Error>,
}

impl<'a> Dialer<'a> {
    pub(super) fn new(link: &'a Link) -> Self {
        Self { link, session: None, rounds: 0, reports: true, rejection: None }
    }

    /// A dialer whose failures do not affect the client's errors or metrics. It serves to close an
    /// old session, or to look for a writable server while a read-only one is in use.
    pub(super) fn unreported(link: &'a Link, session: GrantedSession) -> Self {
        Self { session: Some(session), reports: false, ..Self::new(link) }
    }

    /// Tries until there is a connection. Servers with a quorum are preferred.
    pub(super) async fn connect(&mut self, allow_read_only: bool) -> Result<Ready, Expired> {
        loop {
            self.rejection = None;
            self.back_off().await;
            if let Some(ready) = self.round(false).await? {
                return Ok(ready);
            }
            if allow_read_only && let Some(ready) = self.round(true).await? {
                return Ok(ready);
            }
            if let Some(rejection) = self.rejection.take() {
                self.link.rejected(rejection);
            }
        }
    }

    /// Pauses before every round but the first. The longest pause is a twentieth of the session
    /// timeout (from 20 ms to 1 s), so that a server that comes back is found before the session
    /// expires.
    async fn back_off(&mut self) {
        let timeout = self.session.as_ref().map_or(Duration::MAX, |session| session.timeout);
        let base = Duration::from_millis(20);
        let cap = (timeout / 20).clamp(base, Duration::from_secs(1));
        let policy = ExponentialBackoff { base, cap, max_retries: u32::MAX };
        if let Some(retries) = self.rounds.checked_sub(1) {
            tokio::time::sleep(policy.delay(retries, Duration::ZERO).unwrap_or(cap)).await;
        }
        self.rounds = self.rounds.saturating_add(1);
    }

    /// Tries every address of every server once. A server is tried as soon as its name has
    /// resolved.
    pub(super) async fn round(&mut self, allow_read_only: bool) -> Result<Option<Ready>, Expired> {
        let settings = self.link.settings();
        let patience = || Deadline::after(settings.connection_timeout);
        let mut servers = match patience().run(settings.ensemble.servers()).await {
            Some(Ok(servers)) if !servers.is_empty() => servers,
            failed => {
                let failure = match failed {
                    Some(Ok(_)) => "it names no server".into(),
                    Some(Err(error)) => error.to_string(),
                    None => "no answer".into(),
                };
                self.report("the ensemble provider", failure);
                return Ok(None);
            }
        };
        fastrand::shuffle(&mut servers);
        // A name that hangs must not hold up the others, so all are looked up at once. Those that
        // finish together are taken in the shuffled order.
        let lookup = |server| async move { (server, settings.ensemble.resolve(server).await) };
        let mut lookups: FuturesUnordered<_> = servers.iter().map(lookup).collect();
        let mut unresolved: Vec<_> = servers.iter().collect();
        let mut last_resort = None;
        let mut wait = patience();
        while let Some(Some((server, found))) = wait.run(lookups.next()).await {
            unresolved.retain(|other| *other != server);
            let mut addresses = found.unwrap_or_else(|error| {
                self.report(server, format!("the name does not resolve: {error}"));
                Vec::new()
            });
            fastrand::shuffle(&mut addresses);
            let candidates = servers.len().max(addresses.len());
            for address in addresses {
                // The previous connection was to this address and broke, so it is tried after all
                // others.
                if self.session.as_ref().is_some_and(|session| session.address == address) {
                    last_resort = Some((server, address, candidates));
                } else if let Some(ready) =
                    self.attempt(server, address, candidates, allow_read_only).await?
                {
                    return Ok(Some(ready));
                }
                // At least one name has resolved, so the round now waits only briefly for the
                // others. The wait restarts here because look-ups are not polled during an attempt.
                wait = Deadline::after(self.attempt_limit(candidates));
            }
        }
        unresolved
            .iter()
            .for_each(|server| self.report(server, "the name was not resolved in time"));
        if let Some((server, address, candidates)) = last_resort
            && let Some(ready) = self.attempt(server, address, candidates, allow_read_only).await?
        {
            return Ok(Some(ready));
        }
        Ok(None)
    }

    /// How long one attempt may take. A server that accepts the connection and never answers must
    /// leave time to try the others. So an attempt gets only a share of the connection timeout. It
    /// gets less if a lease could lapse meanwhile, or if the client is closing.
    fn attempt_limit(&self, candidates: usize) -> Duration {
        let candidates = u32::try_from(candidates).unwrap_or(u32::MAX);
        // Even the only address gets several attempts: a server that is starting may accept a
        // connection and never answer it.
        let share = self.link.settings().connection_timeout / candidates.max(3);
        let urgency = match &self.session {
            Some(session) if self.reports => heartbeat_interval(session.timeout),
            _ if self.link.ended().now_or_never().is_some() => CLOSE_TIMEOUT / candidates,
            _ => share,
        };
        urgency.min(share).max(MIN_ATTEMPT)
    }

    async fn attempt(
        &mut self,
        server: &ServerAddress,
        address: SocketAddr,
        candidates: usize,
        allow_read_only: bool,
    ) -> Result<Option<Ready>, Expired> {
        let name = match server.host == address.ip().to_string() {
            true => server.to_string(),
            false => format!("{server} ({})", address.ip()),
        };
        if self.reports {
            self.link.attempt_started(&name);
        }
        let limit = self.attempt_limit(candidates);
        let connect = handshake::connect(
            &server.host,
            address,
            self.link,
            &mut self.session,
            allow_read_only,
        );
        let mut outcome = Deadline::after(limit).run(connect).await;
        if let Some(Err(Failure::Io(failure))) = &outcome
            && self.should_probe_tls()
            && let Some(mistake) = tls_probe::mismatch(failure, address, self.link.settings()).await
        {
            outcome = Some(Err(Failure::Rejected(mistake)));
        }
        match outcome {
            Some(Ok(ready)) => return Ok(Some(ready)),
            Some(Err(Failure::Expired)) => return Err(Expired),
            Some(Err(Failure::Rejected(error))) if self.reports => {
                self.link.attempt_failed(&name, &error);
                self.rejection = Some(error.with_detail(format!("at {name}")));
            }
            Some(Err(failure)) => self.report(name, failure),
            None => self.report(name, format!("no answer within {limit:.1?}")),
        }
        Ok(None)
    }

    /// Whether to probe for a TLS mismatch after a failed attempt. Only a client that has never had
    /// a session does so, in rounds 4, 8, 16 and so on, since each probe opens further connections.
    fn should_probe_tls(&self) -> bool {
        let is_new = self.session.is_none() && self.link.last_zxid() == Zxid::default();
        is_new && self.rounds >= 4 && self.rounds.is_power_of_two()
    }

    fn report(&self, server: impl std::fmt::Display, failure: impl std::fmt::Display) {
        if self.reports {
            self.link.attempt_failed(server, failure);
        }
    }
}
