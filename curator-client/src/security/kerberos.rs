//! The client of SASL's GSSAPI mechanism (RFC 4752), with no security layer.

use std::sync::Arc;

use libgssapi::context::{ClientCtx, CtxFlags, SecurityContext};
use libgssapi::credential::{Cred, CredUsage};
use libgssapi::name::Name;
use libgssapi::oid::{GSS_MECH_KRB5, GSS_NT_HOSTBASED_SERVICE, GSS_NT_KRB5_PRINCIPAL};

use super::refusal;
use super::step::{Service, Step};
use crate::Result;

/// The flag for "no security layer", in the server's offer and in our choice.
const NO_LAYER: u8 = 1;

/// Who the client and the servers are in Kerberos, for [`Sasl::kerberos`](super::Sasl::kerberos).
///
/// The system's GSSAPI library is asked for a ticket for each connection. It uses the cache that
/// `kinit` fills, or the keytab that `KRB5_CLIENT_KTNAME` names. With a keytab, tickets are renewed
/// automatically.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Kerberos {
    principal: Option<String>,
    service: Option<String>,
    /// Held while we ask the key distribution centre (KDC) for a ticket. If the KDC hangs, only one
    /// thread is blocked.
    asking: Arc<tokio::sync::Mutex<()>>,
}

impl Kerberos {
    /// The client's principal. By default it is that of the ticket cache, or the keytab's first.
    pub fn principal(self, principal: impl Into<String>) -> Self {
        Self { principal: Some(principal.into()), ..self }
    }

    /// The service name in the servers' principals; by default `zookeeper` or `bookkeeper`. The
    /// host name of each server is added to it. A name that contains `/` or `@` is instead taken as
    /// the complete principal of every server.
    pub fn service(self, service: impl Into<String>) -> Self {
        Self { service: Some(service.into()), ..self }
    }

    pub(super) async fn start(&self, service: Service, host: &str) -> Result<(Exchange, Vec<u8>)> {
        let server = self.service.as_deref().map(str::trim).unwrap_or(match service {
            Service::ZooKeeper => "zookeeper",
            Service::Bookie => "bookkeeper",
        });
        let (server, kind) = match server.contains(['/', '@']) {
            true => (server.to_owned(), GSS_NT_KRB5_PRINCIPAL),
            false => (format!("{server}@{host}"), GSS_NT_HOSTBASED_SERVICE),
        };
        let (principal, asking) = (self.principal.clone(), self.asking.clone().lock_owned().await);
        // The library keeps the text of an error in the thread where it happened, so errors are
        // formatted inside this closure.
        let ask = move || {
            let _asking = asking;
            let own = credentials(principal.as_deref()).map_err(|error| {
                let hint = "run `kinit`, or name a keytab in KRB5_CLIENT_KTNAME";
                refusal(format!("the client has no Kerberos credentials ({hint}): {error}"))
            })?;
            let no_ticket = |error| refusal(format!("no Kerberos ticket for {server:?}: {error}"));
            let name = Name::new(server.as_bytes(), Some(kind)).map_err(no_ticket)?;
            let flags = CtxFlags::GSS_C_MUTUAL_FLAG | CtxFlags::GSS_C_INTEG_FLAG;
            let mut context = ClientCtx::new(Some(own), name, flags, Some(GSS_MECH_KRB5));
            let token = context.step(None, None).map_err(no_ticket)?;
            let token = token.as_deref().unwrap_or_default().to_vec();
            Ok((Exchange { context, server }, token))
        };
        let asked = tokio::task::spawn_blocking(ask).await;
        asked.map_err(|error| refusal(format!("Kerberos was interrupted: {error}")))?
    }
}

fn credentials(principal: Option<&str>) -> Result<Cred, libgssapi::error::Error> {
    let name = principal.map(|name| Name::new(name.trim().as_bytes(), Some(GSS_NT_KRB5_PRINCIPAL)));
    let mechanisms = libgssapi::oid::OidSet::singleton(GSS_MECH_KRB5)?;
    Cred::acquire(name.transpose()?.as_ref(), None, CredUsage::Initiate, Some(&mechanisms))
}

pub(super) struct Exchange {
    context: ClientCtx,
    server: String,
}

impl Exchange {
    pub(super) fn step(&mut self, token: &[u8]) -> Result<Step> {
        let Self { context, server } = self;
        let unproven =
            |error| refusal(format!("the server did not prove that it is {server:?}: {error}"));
        if !context.is_complete() {
            // This token completes the Kerberos context. The protocol expects an empty token in
            // answer.
            context.step(Some(token), None).map_err(unproven)?;
            if !context.flags().map_err(unproven)?.contains(CtxFlags::GSS_C_MUTUAL_FLAG)
                || !context.is_complete()
            {
                return Err(refusal(format!("the server did not prove that it is {server:?}")));
            }
            return Ok(Step::Send(Vec::new()));
        }
        match *context.unwrap(token).map_err(unproven)? {
            [layers, _, _, _] if layers & NO_LAYER != 0 => {
                let choice = context.wrap(false, &[NO_LAYER, 0, 0, 0]).map_err(unproven)?;
                Ok(Step::SendLast(choice.to_vec()))
            }
            _ => Err(refusal("the server demands a SASL security layer; use TLS for that")),
        }
    }

    pub(super) fn why_refused(&self) -> String {
        match self.context.is_complete() {
            true => "the server does not admit the client's Kerberos principal".into(),
            false => format!(
                "the server refused the Kerberos ticket for {:?}: it has another principal or key, \
                 its clock is off, or it does not use Kerberos",
                self.server
            ),
        }
    }
}
