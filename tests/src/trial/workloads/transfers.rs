//! Transfers between accounts with `atomically`. Each also adds its name to a journal.

use curator_recipes::CreateMode::PersistentSequential;
use curator_recipes::{Draft, Error};

use super::prelude::*;

const TRANSFER: Work = Work("Transfer");
const AUDIT: Work = Work("AuditAccounts");

/// The accounts always add up to zero.
const BALANCE: Rule = Rule("Balance");

const ACCOUNTS: u8 = 3;

#[derive(Serialize, Deserialize)]
struct Sum(i64);

#[derive(Debug)]
pub(super) struct Transfers;

#[async_trait(?Send)]
impl Workload for Transfers {
    fn works(&self) -> Vec<Work> {
        vec![TRANSFER, AUDIT]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(&paths::journal(TRANSFER)).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(try_join(transfer(worker), audit(worker)).map_ok(drop)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        for (Record { at, by, .. }, Sum(sum)) in notes(index.records) {
            if sum != 0 {
                findings.add(BALANCE, format!("at {at} {by} found a sum of {sum}"));
            }
        }
    }
}

fn path(account: u8) -> String {
    format!("/chaos/accounts/{account}")
}

async fn balance(draft: &Draft, account: u8) -> curator_recipes::Result<i64> {
    let data = draft.get(path(account)).await?.unwrap_or_default();
    Ok(value_of(&data).parse().unwrap_or(0))
}

async fn transfer(worker: &Worker) -> Result<()> {
    let journal = paths::journal(TRANSFER);
    loop {
        sleep_about(700).await;
        let operation = worker.begin_write(TRANSFER, Some(&journal), None);
        let changes = [-1, 1].map(|amount| (fastrand::u8(..ACCOUNTS), amount));
        let entry = format!("{journal}/transfer-");
        let noted = worker.zk.transaction().create_as(entry, &operation.name, PersistentSequential);
        let moved = noted.atomically(|draft| async move {
            for (account, amount) in changes {
                draft.set(path(account), (balance(&draft, account).await? + amount).to_string())?;
            }
            Ok::<_, Error>(())
        });
        operation.end(moved.await);
    }
}

async fn audit(worker: &Worker) -> Result<()> {
    loop {
        sleep_about(1000).await;
        let operation = worker.begin(AUDIT);
        let summed = worker.zk.transaction().atomically(|draft| async move {
            let mut sum = 0;
            for account in 0..ACCOUNTS {
                sum += balance(&draft, account).await?;
            }
            Ok::<_, Error>(Sum(sum))
        });
        operation.end(summed.await).inspect(|sum| worker.history.note(sum));
    }
}

#[test]
fn accounts_that_do_not_add_up_fail() {
    crate::trial::check::tests::check(&[BALANCE], |history| history.note(10, "a", &Sum(1)));
}
