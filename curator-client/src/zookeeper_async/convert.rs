//! Conversions between the types of `zookeeper-async` ("the crate") and ours.

use ::zookeeper_async as raw;

use crate::{
    Acl, Error, ErrorKind, EventKind, Identity, Outcome, Permissions, SessionId, Stat, Version,
    WatchEvent, ZPath, Zxid,
};

const PERMISSIONS: [(Permissions, raw::Permission); 5] = [
    (Permissions::READ, raw::Permission::READ),
    (Permissions::WRITE, raw::Permission::WRITE),
    (Permissions::CREATE, raw::Permission::CREATE),
    (Permissions::DELETE, raw::Permission::DELETE),
    (Permissions::ADMIN, raw::Permission::ADMIN),
];

pub(super) fn raw_acl(acl: &[Acl]) -> Vec<raw::Acl> {
    let entry = |Acl { permissions, identity }: &Acl| {
        let granted = PERMISSIONS.into_iter().filter(|(ours, _)| permissions.contains(*ours));
        let granted = granted.fold(raw::Permission::NONE, |all, (_, theirs)| all | theirs);
        raw::Acl::new(granted, &identity.scheme, &identity.id)
    };
    acl.iter().map(entry).collect()
}

pub(super) fn acl(raw::Acl { perms, scheme, id }: raw::Acl) -> Acl {
    let granted = PERMISSIONS.into_iter().filter(|(_, theirs)| perms.can(*theirs));
    Acl::new(granted.map(|(ours, _)| ours).collect(), Identity::new(scheme, id))
}

pub(super) fn raw_version(version: Version) -> Option<i32> {
    match version {
        Version::Any => None,
        Version::Exactly(version) => Some(version),
    }
}

pub(super) fn stat(stat: &raw::Stat) -> Stat {
    Stat {
        czxid: Zxid(stat.czxid),
        mzxid: Zxid(stat.mzxid),
        pzxid: Zxid(stat.pzxid),
        ctime: stat.ctime,
        mtime: stat.mtime,
        version: stat.version,
        cversion: stat.cversion,
        aversion: stat.aversion,
        ephemeral_owner: stat.is_ephemeral().then_some(SessionId(stat.ephemeral_owner)),
        data_length: stat.data_length.try_into().unwrap_or_default(),
        num_children: stat.num_children.try_into().unwrap_or_default(),
    }
}

/// `None` for an event that is about no node.
pub(super) fn event(event: raw::WatchedEvent) -> Option<WatchEvent> {
    let kind = match event.event_type {
        raw::WatchedEventType::NodeCreated => EventKind::Created,
        raw::WatchedEventType::NodeDeleted => EventKind::Deleted,
        raw::WatchedEventType::NodeDataChanged => EventKind::DataChanged,
        raw::WatchedEventType::NodeChildrenChanged => EventKind::ChildrenChanged,
        _ => return None,
    };
    Some(WatchEvent { kind, path: ZPath::new(&event.path?).ok()?, zxid: None })
}

pub(super) fn error(error: raw::ZkError) -> Error {
    match error {
        // The crate turns every code that it does not know into this one.
        raw::ZkError::Unimplemented => Error::new(ErrorKind::Server(error as i32), Outcome::Unknown).with_detail(
            "or another that zookeeper-async does not know, such as an exceeded quota (TTL nodes need `extendedTypesEnabled`)",
        ),
        known => Error::from_code(known as i32),
    }
}
