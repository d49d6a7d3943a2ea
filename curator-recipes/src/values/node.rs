//! The node that holds a value.

use super::Value;
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, Outcome, Receipts, Result, Stat, ZPath, unless,
};

#[derive(Clone, Debug)]
pub(super) struct ValueNode {
    pub(super) zk: Curator,
    pub(super) path: ZPath,
    pub(super) receipts: Receipts,
}

impl ValueNode {
    pub(super) fn new(zk: &Curator, path: &str) -> Result<Self> {
        let path = ZPath::new(path)?;
        Ok(Self { zk: zk.clone(), receipts: Receipts::near(&path)?, path })
    }

    pub(super) fn decode<T: Value>(&self, data: Bytes) -> Result<T> {
        T::decode(data).map_err(|cause| {
            Error::new(ErrorKind::InvalidData, Outcome::NotSent)
                .with_path(self.path.clone())
                .with_detail(cause.to_string())
                .with_source(cause)
        })
    }

    /// Refuses a node that looks as if it was only created as a parent. It may be a container,
    /// which the server deletes together with its data, and a stat does not show whether it is one.
    fn refuse_possible_container(&self, stat: &Stat) -> Result<()> {
        if (stat.version, stat.data_length) == (0, 0) && stat.cversion != 0 {
            let detail = "the node was made as a parent and may be a container, which the server \
                          deletes with its data; use another path, or if it is persistent, set it once";
            return Err(
                Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(self.path.clone())
            );
        }
        Ok(())
    }

    /// Writes `data`, exactly once, if the node still has the version in `seen`. If `seen` is
    /// `None`, it creates the node instead. Returns `false` if another writer got there first.
    pub(super) async fn swap(
        &self,
        seen: Option<Stat>,
        data: Bytes,
        deadline: Deadline,
    ) -> Result<bool> {
        seen.iter().try_for_each(|stat| self.refuse_possible_container(stat))?;
        let version = seen.map(|stat| stat.version);
        let tx = self.zk.transaction().deadline(deadline);
        let tx = match version {
            Some(version) => tx.compare_and_set(&self.path, data, version),
            None => tx.create(&self.path, data),
        };
        loop {
            let Err(error) = self.receipts.commit(tx.clone()).await else { return Ok(true) };
            match (error.kind(), version, self.path.parent()) {
                _ if error.may_have_written() => return Err(error),
                (ErrorKind::NoNode, None, Some(parent)) => {
                    self.zk.ensure_path(parent).temporary().deadline(deadline).await?;
                }
                (ErrorKind::NoNode | ErrorKind::NodeExists | ErrorKind::BadVersion, ..) => {
                    return Ok(false);
                }
                _ => return Err(error),
            }
        }
    }

    /// Writes `data` whatever the node holds. This too is applied exactly once, because a repeat
    /// could overwrite a later write by somebody else.
    pub(super) async fn overwrite(&self, data: Bytes, deadline: Deadline) -> Result<()> {
        let found = unless(ErrorKind::NoAuth, self.zk.exists(&self.path).deadline(deadline).await)?;
        found.flatten().iter().try_for_each(|stat| self.refuse_possible_container(stat))?;
        loop {
            let set = self.zk.transaction().deadline(deadline).set(&self.path, data.clone());
            match self.receipts.commit(set).await {
                Err(error) if error.kind() == ErrorKind::NoNode && !error.may_have_written() => {}
                result => return result,
            }
            if self.swap(None, data.clone(), deadline).await? {
                return Ok(());
            }
        }
    }
}
