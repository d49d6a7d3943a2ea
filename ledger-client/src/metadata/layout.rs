//! Where under the root each ledger's znode lies.

use crate::LedgerId;

/// The first id that the short forms cannot hold.
pub(super) const FIRST_LONG_ID: u64 = i32::MAX as u64;

/// The digits in each level of a path. The last level starts with `L`.
const FLAT: &[usize] = &[10];
const SHORT: &[usize] = &[2, 4, 4];
const LONG: &[usize] = &[3, 4, 4, 4, 4];

/// How a cluster arranges ledgers under its root. It is chosen when the cluster is formatted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// `L0000000042`: deprecated, and limited to ids below 2^31 - 1.
    Flat,
    /// `00/0000/L0042`, and the long form for ids from 2^31 - 1 on.
    #[default]
    Hierarchical,
    /// `000/0000/0000/0000/L0042`.
    LongHierarchical,
}

impl Layout {
    /// Reads the `LAYOUT` node.
    pub(crate) fn decode(data: &[u8]) -> Result<Self, String> {
        let text = String::from_utf8_lossy(data);
        let words: Vec<_> = text.split_whitespace().collect();
        let ["1" | "2", manager] = words[..] else {
            return Err("it is not a BookKeeper layout of version 1 or 2".into());
        };
        // Shaded builds put a prefix before the package, so only the class name counts.
        match manager.rsplit('.').next().and_then(|class| class.strip_suffix(":1")) {
            Some("FlatLedgerManagerFactory" | "flat") => Ok(Self::Flat),
            Some(
                "HierarchicalLedgerManagerFactory"
                | "LegacyHierarchicalLedgerManagerFactory"
                | "hierarchical",
            ) => Ok(Self::Hierarchical),
            Some("LongHierarchicalLedgerManagerFactory") => Ok(Self::LongHierarchical),
            _ => Err(format!("the ledger manager {manager:?} is not supported")),
        }
    }

    /// The content of the `LAYOUT` node.
    pub(crate) fn encode(self) -> String {
        let name = match self {
            Self::Flat => "Flat",
            Self::Hierarchical => "Hierarchical",
            Self::LongHierarchical => "LongHierarchical",
        };
        format!("2\norg.apache.bookkeeper.meta.{name}LedgerManagerFactory:1")
    }

    /// The shapes of path that occur, those of lower ids first.
    pub(crate) fn shapes(self) -> &'static [&'static [usize]] {
        match self {
            Self::Flat => &[FLAT],
            Self::Hierarchical => &[SHORT, LONG],
            Self::LongHierarchical => &[LONG],
        }
    }

    /// The ledger's path below the root, with a leading slash, if the layout can hold the id.
    pub(crate) fn path(self, ledger: LedgerId) -> Option<String> {
        i64::try_from(ledger.0).ok()?;
        let shape = match (self, ledger.0 < FIRST_LONG_ID) {
            (Self::Flat, true) => FLAT,
            (Self::Flat, false) => return None,
            (Self::Hierarchical, true) => SHORT,
            (Self::Hierarchical, false) | (Self::LongHierarchical, _) => LONG,
        };
        let digits = format!("{:0width$}", ledger.0, width = shape.iter().sum());
        let (mut path, mut rest) = (String::new(), digits.as_str());
        for &width in shape {
            let (level, below) = rest.split_at(width);
            path.extend([if below.is_empty() { "/L" } else { "/" }, level]);
            rest = below;
        }
        Some(path)
    }
}

/// The number in a child's name, if the name fits the first level of `shape`.
pub(crate) fn level_number(shape: &[usize], name: &str) -> Option<u64> {
    let digits = if shape.len() == 1 { name.strip_prefix('L')? } else { name };
    let fits = digits.len() == *shape.first()? && digits.bytes().all(|b| b.is_ascii_digit());
    digits.parse().ok().filter(|_| fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_javas() {
        for (layout, id, path) in [
            (Layout::Flat, 42, Some("/L0000000042")),
            (Layout::Flat, FIRST_LONG_ID, None),
            (Layout::Hierarchical, 123_456, Some("/00/0012/L3456")),
            (Layout::Hierarchical, FIRST_LONG_ID - 1, Some("/21/4748/L3646")),
            (Layout::Hierarchical, FIRST_LONG_ID, Some("/000/0000/0021/4748/L3647")),
            (Layout::LongHierarchical, 1 << 32, Some("/000/0000/0042/9496/L7296")),
            (Layout::LongHierarchical, 1 << 63, None),
        ] {
            assert_eq!(layout.path(LedgerId(id)).as_deref(), path);
        }
    }

    #[test]
    fn old_and_shaded_layout_nodes_are_read() {
        let shaded =
            b"2\ndlshade.org.apache.bookkeeper.meta.LongHierarchicalLedgerManagerFactory:1";
        assert_eq!(Layout::decode(shaded), Ok(Layout::LongHierarchical));
        assert_eq!(Layout::decode(b"1\nflat:1"), Ok(Layout::Flat));
        let unknown = Layout::decode(b"2\norg.apache.bookkeeper.meta.MSLedgerManagerFactory:1");
        assert!(unknown.unwrap_err().contains("MSLedgerManagerFactory"));
        assert!(Layout::decode(b"").is_err());
    }
}
