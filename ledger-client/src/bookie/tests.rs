//! What the tests of budgets and of the pool share.

use super::{AddKind, Request};
use crate::model::entry::Seal;
use crate::{DigestType, LedgerId};

pub(crate) fn add(ledger: LedgerId, entry: i64) -> Request {
    let seal = Seal::new(ledger, DigestType::default(), b"");
    Request::Add {
        key: seal.key,
        entry: seal.entry(entry, -1, 0, "".into()),
        kind: AddKind::Synced,
    }
}
