//! Keeps a write from becoming a log record that the servers cannot read back.
//!
//! A server checks the size of a request, but not the size of the log record that it makes from it.
//! If the record is over twice `jute.maxbuffer`, the write still commits. After that no server can
//! catch up with the leader or restart.

use crate::client_core::ClientCore;
use crate::protocol::jute::Sink;
use crate::request::Request;
use crate::settings::Settings;
use crate::{Acl, Auth, Error, ErrorKind, Identity, NewNode, Op, Result};

/// An upper bound on the size of a record's header and digest.
const OVERHEAD_BYTES: usize = 64;

/// The length of a sequence number: ten digits, and a sign once the counter has overflowed.
const SEQUENCE_BYTES: usize = 11;

/// The size of an ACL entry without its scheme and id: the permissions and two lengths.
const ENTRY_BYTES: usize = 12;

/// The length of a colon and a SHA-512 hash in Base64. The servers' `digestAlg` chooses the hash
/// and we are not told which, so we assume the longest.
const HASH_BYTES: usize = 89;

/// The length that we assume for a name that the server chooses, such as one from a certificate or
/// a Kerberos ticket.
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
/// Only two things make an operation longer in the log than on the wire. The server appends
/// sequence numbers. And it replaces each ACL entry of the `auth` scheme with one entry for every
/// identity of the client.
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

/// An upper bound on the size of the ACL entries that name all identities of the client.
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
