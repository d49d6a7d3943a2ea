//! Creating a ledger's record exactly once, alone or together with other nodes.

use curator_framework::{ErrorKind, Transaction};
use futures::future::{join, try_join};

use super::id_generator::Drawn;
use super::{Folder, Versioned, ZooKeeperStore};
use crate::{Error, LedgerId, LedgerMetadata, Result};

/// The id and the place of a ledger that has no record yet. Dropping it leaves nothing behind.
pub(crate) struct Draft {
    id: LedgerId,
    is_chosen: bool,
    path: String,
    folder: Folder,
    /// The node that the id was drawn with. The transaction that creates the ledger also deletes
    /// this node, so it can succeed only once, however often it is sent. For that reason a node is
    /// drawn even if the caller has chosen the id.
    drawn: Drawn,
}

impl ZooKeeperStore {
    /// Stores `template` as a new record, under the `chosen` id or else a new one.
    ///
    /// # Errors
    ///
    /// [`Error::LedgerExists`] if the chosen id is taken.
    pub(crate) async fn create(
        &self,
        template: &LedgerMetadata,
        chosen: Option<LedgerId>,
    ) -> Result<Versioned> {
        loop {
            let draft = self.draft(chosen).await?;
            if let Some(ledger) = self.create_with(draft, template, self.zk.transaction()).await? {
                return Ok(ledger);
            }
        }
    }

    /// The first of the two round trips that create a ledger.
    pub(crate) async fn draft(&self, chosen: Option<LedgerId>) -> Result<Draft> {
        let path_of = |ledger| {
            self.path(ledger).map_err(|_| {
                let layout = self.layout;
                Error::InvalidArgument(format!(
                    "the ledger id {ledger} is too large for the layout {layout:?}"
                ))
            })
        };
        let expected = path_of(chosen.unwrap_or_else(|| self.ids.expected()))?;
        let draw = self.ids.draw(&self.zk, &self.root, self.layout);
        let (drawn, mut folder) =
            try_join(draw, Folder::above(&self.zk, &self.root, &expected)).await?;
        let id = chosen.unwrap_or(drawn.id);
        let path = path_of(id)?;
        if path.rsplit_once('/').is_some_and(|(parent, _)| parent != folder.path().as_str()) {
            folder = Folder::above(&self.zk, &self.root, &path).await?;
        }
        // An ACL that cannot be copied is reported before the caller changes anything.
        folder.op(&path, "")?;
        Ok(Draft { id, is_chosen: chosen.is_some(), path, folder, drawn })
    }

    /// Commits `transaction` and creates the record in one step, exactly once.
    ///
    /// Returns `None` if the draft is out of date. Nothing has changed then, and the caller should
    /// make a new draft.
    pub(crate) async fn create_with(
        &self,
        mut draft: Draft,
        template: &LedgerMetadata,
        transaction: Transaction,
    ) -> Result<Option<Versioned>> {
        let (ledger, deadline) = (draft.id, self.zk.default_deadline());
        let record = LedgerMetadata { id: ledger, ..template.clone() };
        let transaction = (draft.folder.make_in(transaction.delete(&draft.drawn.node))?)
            .op(draft.folder.op(&draft.path, record.encode())?)
            .uncompressed()
            .deadline(deadline);
        // After a lost reply we must tell our own record from another client's. Format 3 has a
        // random token for that. In format 2 the whole record is compared, with its creation time
        // and ensemble (BookKeeper #1967).
        let is_ours = |found: &Versioned| match record.creator_token {
            Some(token) => found.metadata.creator_token == Some(token),
            None => found.metadata.encode() == record.encode(),
        };
        let (mut outage, mut is_in_doubt) = (self.zk.outage().deadline(deadline), false);
        let refusal = loop {
            // The reply to a transaction lacks the new node's version, so a read follows it.
            let (commit, read) = (transaction.clone().commit(), self.read_watched(ledger));
            let (committed, found) = join(commit, deadline.run(read)).await;
            let Err(error) = committed else {
                draft.drawn.note_deleted();
                return match found {
                    Some(Ok(found)) if is_ours(&found) => Ok(Some(found)),
                    // The read can overtake a transaction that had to wait for a new connection.
                    _ => self.load(ledger).await.map(Some),
                };
            };
            is_in_doubt |= error.may_have_written();
            if let Err(refusal) = outage.wait(error).await {
                break refusal;
            }
        };
        if refusal.kind().is_outage() {
            return Err(refusal.into());
        }
        let is_about = |path: &str| refusal.path().is_some_and(|at| at.as_str() == path);
        if is_in_doubt {
            // Delete the id's node first. After that, an earlier attempt has either been applied or
            // never will be, so reading the record gives a final answer.
            let settle = async {
                self.zk.delete(&draft.drawn.node).unique().await?;
                self.load(ledger).await
            };
            match deadline.run(settle).await {
                Some(Ok(found)) if is_ours(&found) => return Ok(Some(found)),
                Some(Ok(_) | Err(Error::NoSuchLedger { .. })) => {}
                Some(Err(_)) | None => return Err(refusal.into()),
            }
        }
        match refusal.kind() {
            ErrorKind::NodeExists if is_about(&draft.path) => match draft.is_chosen {
                true => Err(Error::LedgerExists { ledger }),
                // Somebody chose this id before the generator reached it.
                false => Ok(None),
            },
            // An earlier attempt may have created the ledger, and somebody may have deleted it
            // since. Trying again with the same chosen id would bring a deleted ledger back.
            ErrorKind::NoNode if is_about(&draft.drawn.node) && is_in_doubt && draft.is_chosen => {
                Err(refusal.into())
            }
            // The id's node has gone with its session.
            ErrorKind::NoNode if is_about(&draft.drawn.node) => Ok(None),
            _ if draft.folder.is_outdated_by(&refusal, &draft.path) => Ok(None),
            _ => Err(refusal.into()),
        }
    }
}

impl Draft {
    pub(crate) fn id(&self) -> LedgerId {
        self.id
    }
}
