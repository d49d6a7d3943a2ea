//! The names and the order of items. Java's consumers depend on every character here.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::envelope;
use crate::{Bytes, Error, ErrorKind, Result};

const PREFIX: &str = "queue-";
const SIMPLE_PREFIX: &str = "qn-";
const SEPARATOR: char = '|';
const PRIORITY_DIGITS: usize = 9;
const SEQUENCE_DIGITS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Simple,
    Fifo,
    Priority,
    Delay,
    Id,
}

/// An item's position in its queue. Comparing two places gives the order of delivery.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// In milliseconds since the Unix epoch; 0 outside a delay queue.
    due: u64,
    /// What follows the id or the due time; empty where the name alone gives the order.
    sequence: String,
    pub(super) name: String,
}

impl Place {
    /// How long the item has until it is due, by this machine's clock; `None` if it is due.
    pub(super) fn delay(&self) -> Option<Duration> {
        let now = curator_framework::host::unix_time();
        Duration::from_millis(self.due).checked_sub(now).filter(|delay| !delay.is_zero())
    }
}

impl Layout {
    pub(super) fn prefix(self) -> &'static str {
        if self == Self::Simple { SIMPLE_PREFIX } else { PREFIX }
    }

    /// The position of the child `name`; `None` if that child is not an item.
    pub(super) fn place(self, name: &str) -> Option<Place> {
        let rest = name.strip_prefix(self.prefix())?;
        let sequence = match self {
            Self::Delay | Self::Id => label(name).map_or(rest, |(_, sequence)| sequence),
            Self::Simple | Self::Fifo | Self::Priority => "",
        };
        let due = self.due_millis(name).unwrap_or_default();
        Some(Place { due, sequence: sequence.into(), name: name.into() })
    }

    /// The name under which the item `name` is requeued, without the sequence number that the
    /// server adds.
    pub(super) fn stem(self, name: &str) -> &str {
        let length = match (self, label(name)) {
            (Self::Delay | Self::Id, Some((_, sequence))) => name.len() - sequence.len(),
            _ if self.priority(name).is_some() => PREFIX.len() + PRIORITY_DIGITS,
            _ => self.prefix().len(),
        };
        &name[..length]
    }

    pub(super) fn id(self, name: &str) -> Option<&str> {
        label(name).filter(|_| self == Self::Id).map(|(id, _)| id)
    }

    pub(super) fn priority(self, name: &str) -> Option<i32> {
        let rest = name.strip_prefix(PREFIX).filter(|_| self == Self::Priority)?;
        // Java requeues an item under a bare sequence number. That name is too short to have a
        // priority.
        rest.get(..PRIORITY_DIGITS + SEQUENCE_DIGITS)?;
        u32::from_str_radix(rest.get(1..PRIORITY_DIGITS)?, 16).ok().map(u32::cast_signed)
    }

    pub(super) fn due(self, name: &str) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.due_millis(name)?))
    }

    fn due_millis(self, name: &str) -> Option<u64> {
        let (hex, _) = label(name).filter(|_| self == Self::Delay)?;
        i64::from_str_radix(hex, 16).ok()?.try_into().ok()
    }

    /// The data of the node for one item.
    pub(super) fn pack(self, item: Bytes) -> Result<Bytes> {
        if self == Self::Simple { Ok(item) } else { envelope::encode(&[item]) }
    }

    pub(super) fn unpack(self, node: Bytes) -> Result<Vec<Bytes>> {
        if self == Self::Simple { Ok(vec![node]) } else { envelope::decode(&node) }
    }
}

/// Splits `queue-|<label>|<sequence>`.
fn label(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix(PREFIX)?.strip_prefix(SEPARATOR)?.split_once(SEPARATOR)
}

pub(super) fn priority_stem(priority: i32) -> String {
    format!("{PREFIX}{}{priority:08X}", u8::from(priority >= 0))
}

/// The start of the name of an item with this due time. The time is rounded up, so that no item is
/// delivered early, and is kept within the range that Java can parse.
pub(super) fn delay_stem(since_epoch: Duration) -> String {
    let millis = since_epoch.as_nanos().div_ceil(1_000_000);
    let millis = i64::try_from(millis).unwrap_or(i64::MAX).max(1);
    format!("{PREFIX}{SEPARATOR}{millis:08X}{SEPARATOR}")
}

/// The start of the name of an item with this id. Java replaces `/` and `|` with `_`, which can
/// make different ids equal, so we refuse those characters.
pub(super) fn id_stem(id: &str) -> Result<String> {
    if id.is_empty() || id.contains(['/', SEPARATOR]) {
        let detail = format!("an item's id must not be empty or contain `/` or `|`: {id:?}");
        return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
    }
    Ok(format!("{PREFIX}{SEPARATOR}{id}{SEPARATOR}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ALL: [Layout; 5] =
        [Layout::Simple, Layout::Fifo, Layout::Priority, Layout::Delay, Layout::Id];

    #[test]
    fn stems_are_javas() {
        assert_eq!(priority_stem(5), "queue-100000005");
        assert_eq!(priority_stem(-1), "queue-0FFFFFFFF");
        assert_eq!(delay_stem(Duration::from_micros(254_001)), "queue-|000000FF|");
        assert_eq!(delay_stem(Duration::ZERO), "queue-|00000001|");
        assert_eq!(delay_stem(Duration::MAX), "queue-|7FFFFFFFFFFFFFFF|");
        assert_eq!(id_stem("a b").unwrap(), "queue-|a b|");
    }

    #[test]
    fn a_name_that_java_requeued_has_no_priority_and_is_due() {
        assert_eq!(Layout::Priority.priority("queue-0000000007"), None);
        assert_eq!(Layout::Priority.stem("queue-0000000007"), "queue-");
        assert_eq!(Layout::Delay.place("queue-0000000007").unwrap().delay(), None);
        assert_eq!(Layout::Fifo.stem("queue-00000000070000000009.03"), "queue-");
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(256))]

        #[test]
        fn priorities_sort_as_numbers(a: i32, b: i32) {
            let name = |priority| priority_stem(priority) + "0000000001";
            prop_assert_eq!(Layout::Priority.priority(&name(a)), Some(a));
            let place = |priority| Layout::Priority.place(&name(priority));
            prop_assert_eq!(place(a).cmp(&place(b)), a.cmp(&b));
        }

        #[test]
        fn any_name_keeps_its_labels_when_requeued(
            tail in prop::collection::vec(prop::sample::select(&['|', '0', 'F', '-', 'é']), 0..24),
        ) {
            for layout in ALL {
                let name: String = layout.prefix().chars().chain(tail.iter().copied()).collect();
                prop_assert!(layout.place(&name).is_some());
                let again = [layout.stem(&name), "0000000001"].concat();
                prop_assert_eq!(layout.id(&again), layout.id(&name));
                prop_assert_eq!(layout.priority(&again), layout.priority(&name));
                prop_assert_eq!(layout.due(&again), layout.due(&name));
            }
        }
    }
}
