//! The ACL of write slots. It matters because anybody who can set a slot can make a lost write look
//! as if it had been applied.

use crate::call::Call;
use crate::{Acl, ErrorKind, Identity, Permissions, Result, ZPath};

/// The ACL for a folder of slots under `parent`, and for its slots. It gives access to this client,
/// and to whoever may create nodes under `parent`.
pub(super) async fn below(call: &mut Call, parent: &ZPath) -> Result<Vec<Acl>> {
    let has_credentials = call.zk.session().has_credentials();
    // A client without credentials uses the open ACL at the root without reading the root's ACL.
    // That saves a round trip on a cluster that uses no ACLs.
    if parent.is_root() && !has_credentials {
        return Ok(Acl::open());
    }
    let mut acl = match call.repeat(|session| session.get_acl(parent)).await {
        Ok((acl, _)) => acl,
        Err(error) if error.kind() == ErrorKind::NoAuth => Vec::new(),
        // If `parent` is a missing namespace, it will be created with the open ACL. If it is any
        // other missing node, creating the slot will fail whatever its ACL.
        Err(error) if error.kind() == ErrorKind::NoNode => Acl::open(),
        Err(error) => return Err(error),
    };
    // The server shows `x` for a password's hash to a reader without `ADMIN`. A copy of such an
    // entry would match nobody, so it is left out.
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
    // Add this client. If it has no credentials, the server refuses this entry, and the caller goes
    // on to the next place for slots.
    if has_credentials || acl.is_empty() {
        acl.extend(Acl::creator_only());
    }
    Ok(acl)
}
