//! Who may touch a slot. Anybody who can set one can make a lost write look applied.

use crate::call::Call;
use crate::{Acl, ErrorKind, Identity, Permissions, Result, ZPath};

/// The ACL for a folder of slots under `parent`, and for its slots. It lets in this client and
/// those who may create nodes under `parent`.
pub(super) async fn below(call: &mut Call, parent: &ZPath) -> Result<Vec<Acl>> {
    let has_credentials = call.zk.session().has_credentials();
    // On an ensemble that nobody has secured, this saves a round trip.
    if parent.is_root() && !has_credentials {
        return Ok(Acl::open());
    }
    let mut acl = match call.repeat(|session| session.get_acl(parent)).await {
        Ok((acl, _)) => acl,
        Err(error) if error.kind() == ErrorKind::NoAuth => Vec::new(),
        // A missing namespace is made open, and anywhere else the slot is refused.
        Err(error) if error.kind() == ErrorKind::NoNode => Acl::open(),
        Err(error) => return Err(error),
    };
    // A digest whose hash the server has hidden would match nobody.
    let is_hidden =
        |identity: &Identity| identity.scheme == "digest" && identity.id.ends_with(":x");
    acl.retain(|entry| {
        entry.permissions.contains(Permissions::CREATE) && !is_hidden(&entry.identity)
    });
    if acl.iter().any(|entry| entry.identity == Identity::ANYONE) {
        return Ok(Acl::open());
    }
    for entry in &mut acl {
        entry.permissions |= Permissions::READ | Permissions::WRITE | Permissions::DELETE;
    }
    // The server refuses an ACL that names nobody, and the next place is then tried.
    if has_credentials || acl.is_empty() {
        acl.extend(Acl::creator_only());
    }
    Ok(acl)
}
