//! Keeps a write from becoming a log record that the servers cannot read back.
//!
//! A server checks the size of a request, but not of the record that it makes of it. If that is over
//! twice `jute.maxbuffer`, the write commits, and then no server can follow the leader or restart.

use crate::client_core::ClientCore;
use crate::protocol::jute::Sink;
use crate::request::Request;
use crate::settings::Settings;
use crate::{Acl, Auth, Error, ErrorKind, Identity, NewNode, Op, Result};

/// More than a record's header and digest take.
const OVERHEAD_BYTES: usize = 64;

/// Ten digits, and a sign once the counter has overflowed.
const SEQUENCE_BYTES: usize = 11;

/// What an ACL entry takes beside its scheme and id: the permissions and two lengths.
const ENTRY_BYTES: usize = 12;

/// A colon and SHA-512 in Base64. The servers' `digestAlg` chooses the hash, and we are not told.
const HASH_BYTES: usize = 89;

/// What is allowed for a name that the server chooses, as from a certificate or a Kerberos ticket.
const UNKNOWN_NAME_BYTES: usize = 1024;

/// How much a record may hold.
pub(super) fn limit(settings: &Settings) -> usize {
    settings.max_request_bytes.saturating_mul(2) - OVERHEAD_BYTES
}

/// The longest that the path of `node` can be, with any sequence number.
pub(super) fn path_bytes(node: &NewNode) -> usize {
    node.path_text().len() + if node.mode().is_sequential() { SEQUENCE_BYTES } else { 0 }
}

/// The nodes that `request` creates, each with its position if it is in a transaction.
pub(super) fn new_nodes(request: &Request) -> impl Iterator<Item = (Option<usize>, &NewNode)> {
    let (single, ops) = match request {
        Request::Create(node) => (Some((None, node)), &[][..]),
        Request::Multi(ops) => (None, &ops[..]),
        _ => (None, &[][..]),
    };
    single.into_iter().chain(ops.iter().enumerate().filter_map(|(index, op)| match op {
        Op::Create(node) => Some((Some(index), node)),
        _ => None,
    }))
}

/// Refuses `request`, which takes `request_bytes` on the wire, if its record could be too large.
///
/// No operation is longer in the log than on the wire, but for two things. The server appends
/// sequence numbers, and it replaces each entry of the `auth` scheme with one for every identity.
pub(super) fn check(request: &Request, request_bytes: usize, shared: &ClientCore) -> Result<()> {
    let (mut size, mut creators, mut creator_bytes) = (request_bytes, 0, 0usize);
    let mut count = |acl: &[Acl]| {
        for entry in acl.iter().filter(|entry| entry.identity.scheme == Identity::CREATOR.scheme) {
            creators += 1;
            creator_bytes.put(entry);
        }
    };
    if let Request::SetAcl { acl, .. } = request {
        count(acl);
    }
    for (_, node) in new_nodes(request) {
        size += usize::from(node.mode().is_sequential()) * SEQUENCE_BYTES;
        count(&node.acl);
    }
    if creators > 0 {
        size =
            (size - creator_bytes).saturating_add(identity_bytes(shared).saturating_mul(creators));
    }
    let limit = limit(&shared.settings);
    if size > limit {
        let detail = "the servers could not read this write back from their logs, where a \
                      creator-only ACL lists every identity of the client for every node; split \
                      it, or name one identity in the ACL";
        return Err(Error::not_sent(ErrorKind::TooLarge { size, limit }, detail));
    }
    Ok(())
}

/// The most that the ACL entries for all identities of the client take.
pub(super) fn identity_bytes(shared: &ClientCore) -> usize {
    let entry = |scheme: &str, id_bytes| ENTRY_BYTES + scheme.len() + id_bytes;
    let of_auth = |auth: &Auth| match auth.scheme() {
        "digest" => {
            let user = auth.secret().split(|&byte| byte == b':').next().unwrap_or_default();
            entry("digest", String::from_utf8_lossy(user).len() + HASH_BYTES)
        }
        scheme => entry(scheme, UNKNOWN_NAME_BYTES.max(auth.secret().len())),
    };
    let has_certificate = cfg_select! {
        feature = "tls" => shared.settings.tls.as_ref().is_some_and(|tls| tls.is_mutual()),
        _ => false,
    };
    let certificate = usize::from(has_certificate) * entry("x509", UNKNOWN_NAME_BYTES);
    let login = cfg_select! {
        feature = "sasl" => shared.settings.sasl.as_ref().map_or(0, |sasl| {
            entry("sasl", sasl.user().map_or(UNKNOWN_NAME_BYTES, str::len))
        }),
        _ => 0,
    };
    shared.offered_auth.lock().iter().map(of_auth).sum::<usize>() + certificate + login
}
