//! ACLs and credentials, in the schemes that ZooKeeper has without configuration.

use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use curator_client::{
    Acl, Auth, Error, ErrorKind, Identity, Outcome, Permissions, Result, SessionId,
};
use sha1::{Digest, Sha1};

/// The `digest` credentials that pass every ACL.
pub(crate) const SUPER_USER: &str = "super:curator-test";

/// Who makes a request.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) session: SessionId,
    address: IpAddr,
    digests: Vec<Identity>,
    is_super: bool,
}

impl Caller {
    pub(crate) fn new(session: SessionId, address: IpAddr) -> Self {
        Self { session, address, digests: Vec::new(), is_super: false }
    }

    /// Adds credentials. As in ZooKeeper, a wrong password is not refused. It only gives an
    /// identity that no ACL names.
    pub(super) fn prove(&mut self, auth: &Auth) -> Result<()> {
        match auth.scheme() {
            "digest" => {
                let secret = String::from_utf8_lossy(auth.secret());
                let hash = BASE64_STANDARD.encode(Sha1::digest(&*secret));
                let identity = Identity::new("digest", format!("{}:{hash}", user(&secret)));
                self.is_super |= secret == SUPER_USER;
                if !self.digests.contains(&identity) {
                    self.digests.push(identity);
                }
                Ok(())
            }
            "ip" => Ok(()),
            _ => Err(refused(ErrorKind::Authentication)),
        }
    }

    /// The answer to `whoAmI`.
    pub(super) fn users(&self) -> Vec<Identity> {
        let mut users = vec![Identity::new("ip", self.address.to_string())];
        users.extend(self.digests.iter().map(|digest| Identity::new("digest", user(&digest.id))));
        users.extend(self.is_super.then(|| Identity::new("super", "")));
        users
    }

    /// Whether `acl` grants any of `permissions`.
    pub(super) fn may(&self, permissions: Permissions, acl: &[Acl]) -> bool {
        let mut granting = acl.iter().filter(|entry| entry.permissions.intersects(permissions));
        self.is_super || granting.any(|entry| self.is(&entry.identity))
    }

    fn is(&self, identity: &Identity) -> bool {
        match &*identity.scheme {
            "ip" => Network::parse(&identity.id).is_some_and(|it| it.contains(self.address)),
            _ => *identity == Identity::ANYONE || self.digests.contains(identity),
        }
    }

    /// Checks an ACL and returns it as it is stored. Repeated entries are removed, and the `auth`
    /// scheme is replaced by the caller's own identities.
    pub(super) fn resolve(&self, acl: &[Acl]) -> Result<Arc<[Acl]>> {
        let (mut seen, mut resolved) = (std::collections::HashSet::new(), Vec::new());
        for entry @ Acl { permissions, identity } in acl.iter().filter(|&it| seen.insert(it)) {
            match (&*identity.scheme, &*identity.id) {
                ("auth", _) if !self.digests.is_empty() => {
                    let proven = self.digests.iter().cloned();
                    resolved.extend(proven.map(|identity| Acl::new(*permissions, identity)));
                }
                ("world", "anyone") => resolved.push(entry.clone()),
                ("digest", id) if id.trim_end_matches(':').split(':').count() == 2 => {
                    resolved.push(entry.clone());
                }
                ("ip", id) if Network::parse(id).is_some() => resolved.push(entry.clone()),
                _ => return Err(refused(ErrorKind::InvalidAcl)),
            }
        }
        if resolved.is_empty() { Err(refused(ErrorKind::InvalidAcl)) } else { Ok(resolved.into()) }
    }
}

/// The ACL with its password hashes hidden, as ZooKeeper shows it to a caller without the admin
/// permission.
pub(super) fn without_hashes(acl: &[Acl]) -> Vec<Acl> {
    let mut acl = acl.to_vec();
    for entry in acl.iter_mut().filter(|entry| entry.identity.scheme == "digest") {
        entry.identity.id = format!("{}:x", user(&entry.identity.id)).into();
    }
    acl
}

pub(crate) fn refused(kind: ErrorKind) -> Error {
    Error::new(kind, Outcome::Refused)
}

fn user(digest: &str) -> &str {
    digest.split_once(':').map_or(digest, |(user, _)| user)
}

/// A range of IP addresses: an address, and how many of its last bits may differ.
struct Network(IpAddr, u32);

impl Network {
    fn parse(text: &str) -> Option<Self> {
        let Some((address, bits)) = text.split_once('/') else {
            return Some(Self(text.parse().ok()?, 0));
        };
        let address: IpAddr = address.parse().ok()?;
        let width: u32 = if address.is_ipv4() { 32 } else { 128 };
        Some(Self(address, width.checked_sub(bits.parse().ok()?)?))
    }

    /// The server listens on IPv4 only.
    fn contains(&self, address: IpAddr) -> bool {
        let (IpAddr::V4(own), IpAddr::V4(other)) = (self.0, address) else { return false };
        (own.to_bits() ^ other.to_bits()).unbounded_shr(self.1) == 0
    }
}
