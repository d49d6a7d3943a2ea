//! Reading and setting a node's ACL.

use crate::call::{Call, Fence, Options, awaitable};
use crate::schema::Access;
use crate::{Acl, Curator, ErrorKind, Pending, Result, Session, Stat, Version, ZPath};

impl Curator {
    /// Reads a node's ACL and metadata.
    pub fn get_acl(&self, path: impl AsRef<str>) -> GetAcl {
        GetAcl { options: Options::new(self), path: ZPath::new(path) }
    }

    /// Replaces a node's ACL.
    pub fn set_acl(&self, path: impl AsRef<str>, acl: Vec<Acl>) -> SetAcl {
        let path = ZPath::new(path);
        SetAcl { options: Options::new(self), path, acl, version: Version::Any, once: false }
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
/// If the reply is lost, the outcome is unknown, unless the change is applied [`once`](Self::once).
/// A change that names a [`version`](Self::version) is sent again. It then succeeds if the first
/// copy was not applied, and otherwise its outcome stays unknown.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct SetAcl {
    options: Options,
    path: Result<ZPath>,
    acl: Vec<Acl>,
    version: Version,
    once: bool,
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

    /// Applies the change exactly once, even if its reply is lost.
    ///
    /// A transaction cannot change an ACL, so no write slot can be used. Instead the request names
    /// the ACL's version, which is read first unless you give one. After a lost reply, the call
    /// succeeds if the version has risen by exactly one and the ACL is the one asked for. The
    /// outcome stays unknown if the ACL has changed again, or cannot be read.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    fn run(self) -> Pending<Stat> {
        let Self { options, path, acl, version, once } = self;
        options.run("set_acl", path, move |mut call, path| async move {
            call.check(&path, Access::SetAcl(&acl))?;
            let send = |session: &Session| session.set_acl(&path, acl.clone(), version);
            match version {
                _ if once => set_once(&mut call, &path, &acl, version).await,
                Version::Any => call.write(Fence::None, send).await,
                Version::Exactly(_) => call.write_versioned(&path, send).await,
            }
        })
    }
}

async fn set_once(call: &mut Call, path: &ZPath, acl: &[Acl], version: Version) -> Result<Stat> {
    loop {
        let from = match version {
            Version::Exactly(version) => version,
            Version::Any => call.repeat(|session| session.get_acl(path)).await?.1.aversion,
        };
        let send = |session: &Session| session.set_acl(path, acl.to_vec(), from.into());
        let error = match call.write_versioned(path, send).await {
            Err(error) if error.kind() == ErrorKind::BadVersion => error,
            result => return result,
        };
        if error.may_have_written() {
            let (found, stat) = call.repeat(|session| session.get_acl(path)).await?;
            let is_ours = stat.aversion == from.wrapping_add(1) && is_stored_as(acl, &found);
            return if is_ours { Ok(stat) } else { Err(error) };
        }
        if version != Version::Any {
            return Err(error);
        }
    }
}

/// Whether `found` is what the server would store for `asked`. The server drops repeated entries,
/// and replaces an entry of the `auth` scheme with one for each identity of the client.
fn is_stored_as(asked: &[Acl], found: &[Acl]) -> bool {
    let fits = |asked: &Acl, found: &Acl| {
        let is_login = !matches!(&*found.identity.scheme, "world" | "ip");
        asked == found
            || asked.identity.scheme == "auth" && is_login && asked.permissions == found.permissions
    };
    asked.iter().all(|asked| found.iter().any(|found| fits(asked, found)))
        && found.iter().all(|found| asked.iter().any(|asked| fits(asked, found)))
}
