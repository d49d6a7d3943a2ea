//! What the name of a contender's node says about it.

use curator_framework::ops::unprotected_name;

use crate::Stat;

/// The sort of lock that a node stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NodeKind {
    /// A mutex or a leader selector: `lock-`, or kazoo's `__lock__`.
    Mutex,
    /// A read lock: `__READ__`, or kazoo's `__rlock__`.
    Read,
    /// A write lock: `__WRIT__`.
    Write,
    /// A leader latch: `latch-`.
    Latch,
    /// A semaphore's permit: `lease-`.
    Permit,
    /// Any other ephemeral node with a sequence number. It counts as exclusive.
    Foreign,
}

/// What stands before the sequence number. Java sorts by the text that follows these.
const MARKERS: [(&str, NodeKind); 7] = [
    ("lock-", NodeKind::Mutex),
    ("__READ__", NodeKind::Read),
    ("__WRIT__", NodeKind::Write),
    ("latch-", NodeKind::Latch),
    ("lease-", NodeKind::Permit),
    ("__lock__", NodeKind::Mutex),
    ("__rlock__", NodeKind::Read),
];

impl NodeKind {
    pub(super) fn marker(self) -> &'static str {
        let (marker, _) =
            MARKERS.iter().find(|(_, kind)| *kind == self).expect("we make no foreign nodes");
        marker
    }

    /// The name of each of `count` nodes that one call makes, up to its number.
    pub(super) fn stem(self, count: usize) -> String {
        let marker = self.marker();
        if count == 1 { marker.into() } else { format!("{count}x-{marker}") }
    }

    pub(super) fn excludes(self, other: Self) -> bool {
        (self, other) != (Self::Read, Self::Read)
    }

    /// A lasting node that merely has a number in its name is data, or the path of another lock.
    pub(crate) fn contends(self, stat: Stat) -> bool {
        self != Self::Foreign || stat.ephemeral_owner.is_some()
    }

    fn ending(stem: &str) -> Option<Self> {
        MARKERS.iter().find(|(marker, _)| stem.ends_with(marker)).map(|&(_, kind)| kind)
    }
}

/// The name or the path of the read node to which we downgrade the write node `write`.
pub(super) fn downgraded(write: &str) -> String {
    let (before, sequence) =
        write.rsplit_once(NodeKind::Write.marker()).expect("a write node has its marker");
    [before, NodeKind::Read.marker(), sequence].concat()
}

/// How many nodes were asked for together with the one called `name`.
pub(super) fn group_size(name: &str) -> usize {
    let count = unprotected_name(name).split_once("x-").and_then(|(count, _)| count.parse().ok());
    count.unwrap_or(1)
}

/// A child with a sequence number. All children of a path draw on one counter, so the numbers order
/// contenders of any recipe and any library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place<'a> {
    pub(super) name: &'a str,
    pub(super) kind: NodeKind,
    pub(super) sequence: i64,
}

impl<'a> Place<'a> {
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        const WIDTH: usize = 10;
        let count = name.bytes().rev().take(WIDTH).take_while(u8::is_ascii_digit).count();
        let (stem, digits) = name.split_at(name.len() - count);
        let number: i64 = digits.parse().ok()?;
        // Past its overflow the counter is negative, and the sign may take a digit's place. Java
        // puts such a node first, where it believes that it holds, so we wait for it too.
        let (kind, sequence) = match stem.strip_suffix('-').and_then(NodeKind::ending) {
            Some(kind) if count >= WIDTH - 1 => (kind, -number),
            _ if count == WIDTH => (NodeKind::ending(stem).unwrap_or(NodeKind::Foreign), number),
            _ => return None,
        };
        Some(Self { name, kind, sequence })
    }

    /// Whether the number tells when the node came. A counter that has reached its end gives the
    /// highest number again and again, and negative ones to requests that arrive together.
    pub(super) fn is_orderly(self) -> bool {
        (0..i64::from(i32::MAX)).contains(&self.sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(name: &str, expected: Option<(NodeKind, i64)>) {
        assert_eq!(Place::parse(name).map(|place| (place.kind, place.sequence)), expected);
    }

    #[test]
    fn names_of_every_library_are_read() {
        check(
            "_c_0b0e7a52-3f4c-4d3e-9a51-6f1f0c2d8e77-lock-0000000007",
            Some((NodeKind::Mutex, 7)),
        );
        check("_c_x-__READ__0000000012", Some((NodeKind::Read, 12)));
        check("_c_x-__WRIT__2147483647", Some((NodeKind::Write, 2_147_483_647)));
        check("9f2c__lock__0000000003", Some((NodeKind::Mutex, 3)));
        check("9f2c__rlock__0000000004", Some((NodeKind::Read, 4)));
        check("x-72057594-0000000005", Some((NodeKind::Foreign, 5)));
        check("node70000000006", Some((NodeKind::Foreign, 6)));
    }

    #[test]
    fn overflowed_numbers_are_negative() {
        check("_c_x-lock--2147483648", Some((NodeKind::Mutex, -2_147_483_648)));
        check("_c_x-latch--000000001", Some((NodeKind::Latch, -1)));
        check("9f2c__lock__-2147483647", Some((NodeKind::Mutex, -2_147_483_647)));
    }

    #[test]
    fn other_children_have_no_place() {
        for name in ["leases", "block-5", "lock-", "lock-000000001", "é123", "7"] {
            check(name, None);
        }
    }
}
