//! Reading and setting a node's ACL.

use crate::call::{Options, awaitable};
use crate::lookup::{Lookup, Verdict, Write};
use crate::schema::Access;
use crate::{Acl, Curator, Pending, Reply, Result, Session, Stat, Version, ZPath};

impl Curator {
    /// Reads a node's ACL and metadata.
    pub fn get_acl(&self, path: impl AsRef<str>) -> GetAcl {
        GetAcl { options: Options::new(self), path: ZPath::new(path.as_ref()) }
    }

    /// Replaces a node's ACL.
    pub fn set_acl(&self, path: impl AsRef<str>, acl: Vec<Acl>) -> SetAcl {
        let path = ZPath::new(path.as_ref());
        SetAcl { options: Options::new(self), path, acl, version: Version::Any }
    }
}

/// The builder of [`Curator::get_acl`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct GetAcl {
    options: Options,
    path: Result<ZPath>,
}

/// The builder of [`Curator::set_acl`].
///
/// After a lost reply it is repeated if it names a [`version`](Self::version) that the ACL still
/// has. Otherwise its outcome is unknown: no zxid records a change of ACL.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct SetAcl {
    options: Options,
    path: Result<ZPath>,
    acl: Vec<Acl>,
    version: Version,
}

awaitable!(GetAcl => (Vec<Acl>, Stat));
awaitable!(SetAcl => Stat);

impl GetAcl {
    fn run(self) -> Pending<(Vec<Acl>, Stat)> {
        self.options.read("get_acl", self.path, Session::get_acl)
    }
}

impl SetAcl {
    /// Sets the ACL only if the node's [`aversion`](Stat::aversion) is this.
    pub fn version(self, version: impl Into<Version>) -> Self {
        Self { version: version.into(), ..self }
    }

    fn run(self) -> Pending<Stat> {
        self.options.run("set_acl", self.path, move |mut call, path| async move {
            call.check(&path, Access::SetAcl(&self.acl))?;
            call.write(&AclChange { path, acl: self.acl, version: self.version }).await
        })
    }
}

struct AclChange {
    path: ZPath,
    acl: Vec<Acl>,
    version: Version,
}

impl Write for AclChange {
    type Reply = Stat;
    type Output = Stat;

    fn send(&self, session: &Session) -> Reply<Stat> {
        session.set_acl(&self.path, self.acl.clone(), self.version)
    }

    fn output(&self, stat: Stat) -> Stat {
        stat
    }

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Stat>> {
        Ok(match lookup.stat(&self.path).await? {
            Some(stat) if lookup.is_older(stat.czxid) && self.version == stat.aversion.into() => {
                lookup.absent(true)
            }
            Some(_) | None => Verdict::Unclear,
        })
    }
}
