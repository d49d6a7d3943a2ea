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

/// The text just before the sequence number in each kind of name. Java sorts nodes by what follows
/// this text, so it must not change.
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
    pub(crate) fn marker(self) -> &'static str {
        let (marker, _) =
            MARKERS.iter().find(|(_, kind)| *kind == self).expect("we make no foreign nodes");
        marker
    }

    /// The name, without its sequence number, of each of the `count` nodes that one call makes.
    pub(crate) fn stem(self, count: usize) -> String {
        let marker = self.marker();
        if count == 1 { marker.into() } else { format!("{count}x-{marker}") }
    }

    pub(crate) fn excludes(self, other: Self) -> bool {
        (self, other) != (Self::Read, Self::Read)
    }

    /// Whether a node of this kind takes part in the queue. A persistent node with an unknown name
    /// does not, even if the name ends in a number: it is a user's data, or the path of another
    /// lock.
    pub(crate) fn contends(self, stat: Stat) -> bool {
        self != Self::Foreign || stat.ephemeral_owner.is_some()
    }

    fn ending(stem: &str) -> Option<Self> {
        MARKERS.iter().find(|(marker, _)| stem.ends_with(marker)).map(|&(_, kind)| kind)
    }
}

/// The name or the path of the read node to which we downgrade the write node `write`.
pub(crate) fn downgraded(write: &str) -> String {
    let (before, sequence) =
        write.rsplit_once(NodeKind::Write.marker()).expect("a write node has its marker");
    [before, NodeKind::Read.marker(), sequence].concat()
}

/// How many nodes were asked for together with the one called `name`.
pub(crate) fn group_size(name: &str) -> usize {
    let count = unprotected_name(name).split_once("x-").and_then(|(count, _)| count.parse().ok());
    count.unwrap_or(1)
}

/// A child's name, split into its kind and its sequence number. All children of a path get their
/// numbers from one counter, so the numbers order the contenders of every recipe and library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ParsedName<'a> {
    pub(crate) name: &'a str,
    pub(crate) kind: NodeKind,
    pub(crate) sequence: i64,
}

impl<'a> ParsedName<'a> {
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        const WIDTH: usize = 10;
        let (mut count, mut number, mut scale) = (0, 0, 1);
        for digit in name.bytes().rev().take(WIDTH).take_while(u8::is_ascii_digit) {
            (count, number, scale) =
                (count + 1, number + scale * i64::from(digit - b'0'), scale * 10);
        }
        let stem = &name[..name.len() - count];
        // After the counter has overflowed it is negative, and the minus sign may replace one of
        // the ten digits. Java sorts such a node first, so its owner believes that it holds. We
        // therefore wait for it too.
        let (kind, sequence) = match stem.strip_suffix('-').and_then(NodeKind::ending) {
            Some(kind) if count >= WIDTH - 1 => (kind, -number),
            _ if count == WIDTH => (NodeKind::ending(stem).unwrap_or(NodeKind::Foreign), number),
            _ => return None,
        };
        Some(Self { name, kind, sequence })
    }

    /// Whether the number gives the order of arrival. It does not once the counter has reached its
    /// end. The server then gives out the highest number again and again, and negative numbers to
    /// requests that arrive together.
    pub(crate) fn has_ordered_number(self) -> bool {
        (0..i64::from(i32::MAX)).contains(&self.sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(name: &str, expected: Option<(NodeKind, i64)>) {
        assert_eq!(ParsedName::parse(name).map(|place| (place.kind, place.sequence)), expected);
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
