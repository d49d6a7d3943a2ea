//! Why there were not enough bookies.

use std::fmt;

use crate::error::List;
use crate::{BookieError, BookieId};

/// Why an ensemble could not be formed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The size of the ensemble.
    pub needed: usize,
    /// How many bookies are registered as writable.
    pub writable: usize,
    /// The bookies that could not be used, each with the reason.
    pub left_out: Vec<(BookieId, Exclusion)>,
}

impl Shortage {
    /// Whether bookies failed, and all of them in TLS or SASL.
    pub(crate) fn is_due_to_handshakes(&self) -> bool {
        let failures = self.left_out.iter().filter_map(|(_, exclusion)| match exclusion {
            Exclusion::Failed(error) => Some(matches!(error, BookieError::Handshake(_))),
            _ => None,
        });
        failures.min() == Some(true)
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} needed, {} writable", self.needed, self.writable)?;
        if !self.left_out.is_empty() {
            write!(f, "; left out: {}", List(&self.left_out))?;
        }
        Ok(())
    }
}

/// Why a bookie was left out of an ensemble.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exclusion {
    /// It is registered as read-only.
    ReadOnly,
    /// It belongs to the cluster but is not registered.
    NotRunning,
    /// It failed while this ledger was written to it.
    Failed(BookieError),
    /// The placement policy did not take it.
    Policy,
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadOnly => f.write_str("read-only"),
            Self::NotRunning => f.write_str("not running"),
            Self::Failed(error) => error.fmt(f),
            Self::Policy => f.write_str("not taken by the placement policy"),
        }
    }
}
