//! Summing up what the ledgers lack, and which nodes are too open.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;

use super::{Diagnosis, Finding};
use crate::admin::census::Depth;
use crate::admin::{Admin, Damage, Harm, OpenNode, Scope};
use crate::{BookieError, BookieId, LedgerId, Result};

/// Counts the ledgers that have one kind of damage. All damage of one ledger is reported together,
/// so comparing with the last ledger is enough to count each once.
#[derive(Default)]
struct Affected {
    ledgers: u64,
    last: Option<LedgerId>,
    example: Option<String>,
}

impl Affected {
    fn add(&mut self, damage: &Damage) {
        if self.example.is_none() || self.last != damage.ledger {
            (self.ledgers, self.last) = (self.ledgers + 1, damage.ledger);
        }
        self.example.get_or_insert_with(|| damage.to_string());
    }

    fn finding(self, make: impl FnOnce(u64, String) -> Finding) -> Option<Finding> {
        Some(make(self.ledgers, self.example?))
    }
}

impl Diagnosis {
    pub(super) async fn check_copies(&mut self, admin: &Admin) -> Result<()> {
        let mut verify = admin.verify(Scope::All);
        verify.depth = Depth::Glance;
        let [mut missing, mut unavailable, mut lost, mut unchecked] = <[Affected; 4]>::default();
        let (mut gone, mut silent) = (BTreeMap::<BookieId, Affected>::new(), BTreeSet::new());
        let note = |damage: Damage| match &damage.harm {
            Harm::Short { bookie, cause: BookieError::Gone } => {
                gone.entry(bookie.clone()).or_default().add(&damage);
            }
            Harm::Short { cause, .. } if cause.is_loss() => missing.add(&damage),
            Harm::Short { bookie, .. } if self.is_out_of_reach(bookie) => {}
            Harm::Short { bookie, cause } => {
                if silent.insert(bookie.clone()) {
                    let subject = format!("the copies on bookie {bookie}");
                    self.findings.push(Finding::CheckFailed { subject, cause: cause.to_string() });
                }
            }
            Harm::Unavailable => unavailable.add(&damage),
            Harm::Lost | Harm::Deleted => lost.add(&damage),
            Harm::Unchecked(_) => unchecked.add(&damage),
        };
        let summary = verify.run(note).await?;

        for (bookie, Affected { ledgers, .. }) in gone {
            self.findings.push(Finding::BookieGone { bookie, ledgers });
        }
        let findings = [
            missing.finding(|ledgers, example| Finding::CopiesMissing { ledgers, example }),
            unavailable
                .finding(|ledgers, example| Finding::EntriesUnavailable { ledgers, example }),
            lost.finding(|ledgers, example| Finding::EntriesLost { ledgers, example }),
            unchecked.finding(|count, cause| Finding::CheckFailed {
                subject: format!("{count} of the ledgers and logs"),
                cause,
            }),
        ];
        self.findings.extend(findings.into_iter().flatten());
        if summary.is_sound() {
            self.passed.push(match summary.sampled {
                0 => format!("every ledger has all its copies: {}", summary.ledgers),
                sampled => format!(
                    "no copy is missing as far as was checked; {sampled} of {} ledgers were only \
                     sampled, and `curatorctl cluster verify` reads them whole",
                    summary.ledgers
                ),
            });
        }
        Ok(())
    }

    fn is_out_of_reach(&self, wanted: &BookieId) -> bool {
        self.findings.iter().any(|finding| {
            matches!(finding, Finding::BookieStopped { bookie }
                | Finding::BookieUnreachable { bookie, .. } if bookie == wanted)
        })
    }

    pub(super) async fn check_access(&mut self, admin: &Admin) -> Result<()> {
        // For the nodes that can be closed, and for those that cannot: the first node, and how many
        // more there are.
        let mut kinds = BTreeMap::<bool, (OpenNode, u64)>::new();
        let mut nodes = admin.open_nodes();
        while let Some(node) = nodes.try_next().await? {
            kinds.entry(node.can_be_closed).and_modify(|kind| kind.1 += 1).or_insert((node, 0));
        }
        if kinds.is_empty() {
            let passed = "no node of the cluster or its logs is more open than the node above it";
            self.passed.push(passed.into());
        }
        for (can_be_closed, (node, others)) in kinds.into_iter().rev() {
            let (path, above) = (node.path.to_string(), node.above.to_string());
            self.findings.push(match can_be_closed {
                true => Finding::OpenNodes { path, above, others },
                false => Finding::WiderNodes { path, above, others },
            });
        }
        Ok(())
    }
}
