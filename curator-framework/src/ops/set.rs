//! Setting a node's data.

use super::make_namespace;
use crate::call::{Options, awaitable};
use crate::lookup::{Lookup, Verdict, Write};
use crate::schema::Access;
use crate::{
    Bytes, Curator, ErrorKind, IntoData, Node, Pending, Reply, Result, Session, Stat, Version,
    ZPath,
};

impl Curator {
    /// Replaces a node's data.
    #[doc(alias = "setData")]
    pub fn set(&self, path: impl AsRef<str>, data: impl IntoData) -> Set {
        Set {
            options: Options::new(self),
            path: ZPath::new(path.as_ref()),
            data: data.into_data(),
            version: Version::Any,
            idempotent: false,
            compressed: None,
        }
    }
}

/// The builder of [`Curator::set`].
///
/// After a lost reply the set is repeated if the node shows that it was not applied. Otherwise its
/// outcome is unknown, unless it is [`idempotent`](Self::idempotent).
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Set {
    options: Options,
    path: Result<ZPath>,
    data: Bytes,
    version: Version,
    idempotent: bool,
    compressed: Option<bool>,
}

awaitable!(Set => Stat);

impl Set {
    /// Sets the data only if the node has this version.
    pub fn version(self, version: impl Into<Version>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// After a lost reply, succeeds if the node has this data (and the next version, if one was
    /// given), and otherwise repeats the set. Another writer of the same bytes looks like success.
    /// Without a version, the repeat overwrites whatever was written in between.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Compresses the data.
    pub fn compressed(self) -> Self {
        Self { compressed: Some(true), ..self }
    }

    /// Stores the data as it is, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        Self { compressed: Some(false), ..self }
    }

    fn run(self) -> Pending<Stat> {
        let Self { options, path, data, version, idempotent, compressed } = self;
        options.run("set", path, move |mut call, path| async move {
            call.check(&path, Access::Set(&data))?;
            let data = call.zk.pack(&path, data, compressed)?;
            let set = SetData { path, data, version, idempotent };
            loop {
                match call.write(&set).await {
                    Err(error) if error.kind() == ErrorKind::NoNode && set.path.is_root() => {
                        make_namespace(&call, error).await?;
                    }
                    result => return result,
                }
            }
        })
    }
}

pub(super) struct SetData {
    pub(super) path: ZPath,
    pub(super) data: Bytes,
    pub(super) version: Version,
    pub(super) idempotent: bool,
}

impl Write for SetData {
    type Reply = Stat;
    type Output = Stat;

    fn send(&self, session: &Session) -> Reply<Stat> {
        session.set(&self.path, self.data.clone(), self.version)
    }

    fn output(&self, stat: Stat) -> Stat {
        stat
    }

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Stat>> {
        let Some(Node { data, stat }) = lookup.node(&self.path).await? else {
            return Ok(match lookup.has_same_children(self.path.parent()).await? {
                true => lookup.absent(self.idempotent),
                false => Lookup::unknown(self.idempotent),
            });
        };
        // Of all sets that expect one version, one at most succeeds.
        let steps_past = match self.version {
            Version::Exactly(expected) => Some(stat.version.wrapping_sub(expected)),
            Version::Any => None,
        };
        let is_ruled_out = |steps| steps <= 0 || steps == 1 && data != self.data;
        let is_same_node = lookup.is_older(stat.czxid);
        Ok(if lookup.is_older(stat.mzxid) || is_same_node && steps_past.is_some_and(is_ruled_out) {
            lookup.absent(self.idempotent || steps_past.is_some())
        } else if self.idempotent && data == self.data && matches!(steps_past, None | Some(1)) {
            Verdict::Applied(stat)
        } else {
            // A version says nothing about a later node at the same path.
            Lookup::unknown(self.idempotent && (is_same_node || steps_past.is_none()))
        })
    }
}
