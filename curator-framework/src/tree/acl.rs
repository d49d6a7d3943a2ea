//! ACLs as text, how two of them compare, and setting one throughout a tree.

use futures::future::{ready, try_join_all};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use super::{in_batches, is_bookkeeping};
use crate::ops::Visit;
use crate::{Acl, Curator, ErrorKind, Identity, Permissions, Result, ZPath};

const LETTERS: [(char, Permissions); 5] = [
    ('c', Permissions::CREATE),
    ('d', Permissions::DELETE),
    ('r', Permissions::READ),
    ('w', Permissions::WRITE),
    ('a', Permissions::ADMIN),
];

/// An entry as ZooKeeper's shell takes it, such as `world:anyone:cdrwa`. For a `digest` identity
/// the text includes the password's hash.
pub fn format_acl(entry: &Acl) -> String {
    let granted = LETTERS.iter().filter(|(_, flag)| entry.permissions.contains(*flag));
    let letters: String = granted.map(|(letter, _)| letter).collect();
    format!("{}:{}:{letters}", entry.identity.scheme, entry.identity.id)
}

/// Undoes [`format_acl`]. The letters may be in any order and case.
pub fn parse_acl(text: impl AsRef<str>) -> Option<Acl> {
    let text = text.as_ref();
    let (scheme, rest) = text.trim().split_once(':')?;
    let (id, letters) = rest.rsplit_once(':')?;
    let flag = |letter: char| LETTERS.iter().find(|(known, _)| letter.eq_ignore_ascii_case(known));
    let permissions = letters.chars().map(|letter| Some(flag(letter)?.1)).collect::<Option<_>>()?;
    Some(Acl::new(permissions, Identity::new(scheme, id)))
}

/// Gives a node and everything below it the same ACL, and yields each node once it is done.
///
/// Children are changed before their parent, so an ACL that shuts the caller out does not stop the
/// work halfway. A node that may not be changed or listed is yielded with a
/// [`refusal`](Visit::refusal), and the work goes on. The servers' own `/zookeeper` and the write
/// slots in `_receipts` are left alone.
pub fn set_acl(
    zk: &Curator,
    path: impl AsRef<str>,
    acl: Vec<Acl>,
) -> BoxStream<'static, Result<Visit>> {
    let top = match ZPath::new(path) {
        Ok(top) => top,
        Err(error) => return stream::iter([Err(error)]).boxed(),
    };
    let visits = zk.walk(&top).children_first().into_stream().try_filter({
        let zk = zk.clone();
        move |visit| ready(!is_bookkeeping(&zk, &top, &visit.path))
    });
    let zk = zk.clone();
    let done = in_batches(visits, move |visits| {
        try_join_all(visits.into_iter().map(|mut visit| {
            let set = zk.set_acl(&visit.path, acl.clone()).once();
            async move {
                match set.await {
                    Ok(_) => {}
                    Err(error) if error.kind() == ErrorKind::NoNode => return Ok(None),
                    Err(error)
                        if error.kind() == ErrorKind::NoAuth && !error.may_have_written() =>
                    {
                        visit.refusal = Some(error);
                    }
                    Err(error) => return Err(error),
                }
                Ok(Some(visit))
            }
        }))
    });
    done.try_filter_map(|visit| ready(Ok(visit))).boxed()
}

/// Whether the server has put `x` in place of a password's hash. It does so for a reader that lacks
/// the `ADMIN` permission. Stored again, such an entry would match no password.
pub(super) fn hides_hash(acl: &[Acl]) -> bool {
    acl.iter().any(|entry| entry.identity.scheme == "digest" && entry.identity.id.ends_with(":x"))
}

/// Whether two lists have the same entries, in any order. `None` if they look the same, but the
/// server has hidden password hashes that may differ.
pub(super) fn is_same(left: &[Acl], right: &[Acl]) -> Option<bool> {
    let is_hidden = hides_hash(left) || hides_hash(right);
    let entries = |acl: &[Acl]| {
        let mut entries: Vec<_> = (acl.iter())
            .map(|Acl { permissions, identity: Identity { scheme, id } }| {
                let user = id.split(':').next().filter(|_| is_hidden && scheme == "digest");
                (scheme.to_string(), user.unwrap_or(id).to_owned(), permissions.bits())
            })
            .collect();
        entries.sort_unstable();
        entries.dedup();
        entries
    };
    let is_same = left == right || entries(left) == entries(right);
    (!is_same || !is_hidden).then_some(is_same)
}

/// What `acl` lets `identity` do, through its own entries or those for `world:anyone`.
pub(super) fn granted(acl: &[Acl], identity: &Identity) -> Permissions {
    let applies = |entry: &&Acl| entry.identity == *identity || entry.identity == Identity::ANYONE;
    acl.iter().filter(applies).map(|entry| entry.permissions).collect()
}

/// Whether `new` lets somebody do something that `old` does not.
pub(super) fn opens_up(old: &[Acl], new: &[Acl]) -> bool {
    new.iter().any(|entry| !granted(old, &entry.identity).contains(entry.permissions))
}
