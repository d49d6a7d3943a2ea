//! Reading and changing which servers are members of the ZooKeeper cluster.

use crate::call::{Fence, Options, awaitable};
use crate::servers::Membership;
use crate::{Curator, Error, ErrorKind, Node, Pending, Reconfig, Result, Session, Watch, ZPath};

/// Where the servers publish their membership. No chroot or namespace applies to it.
const CONFIG: &str = "/zookeeper/config";

impl Curator {
    /// Reads the ensemble's membership: a `server.<id>=` line for each member, and its `version=`.
    pub fn get_config(&self) -> GetConfig {
        GetConfig { options: Options::new(self) }
    }

    /// Changes the ensemble's membership, and returns the new one. The servers need
    /// `reconfigEnabled`, and the client needs write access to `/zookeeper/config`.
    pub fn reconfig(&self, change: Reconfig) -> Reconfigure {
        Reconfigure { options: Options::new(self), change, from: None, once: false }
    }
}

/// The builder of [`Curator::get_config`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct GetConfig {
    options: Options,
}

/// A [`GetConfig`] that also returns a [`Watch`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct WatchConfig {
    options: Options,
}

/// The builder of [`Curator::reconfig`].
///
/// A change of members often closes the connection that asked for it. The outcome is then unknown,
/// unless the change is applied [`once`](Self::once).
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Reconfigure {
    options: Options,
    change: Reconfig,
    from: Option<i64>,
    once: bool,
}

awaitable!(GetConfig => Node);
awaitable!(WatchConfig => (Node, Watch));
awaitable!(Reconfigure => Node);

impl GetConfig {
    /// Also watches for the membership to change.
    pub fn watched(self) -> WatchConfig {
        WatchConfig { options: self.options }
    }

    fn run(self) -> Pending<Node> {
        let get = |session: &Session, path: &ZPath| session.without_chroot().get(path);
        self.options.read("get_config", ZPath::new(CONFIG), get)
    }
}

impl WatchConfig {
    fn run(self) -> Pending<(Node, Watch)> {
        let get = |session: &Session, path: &ZPath| session.without_chroot().get_watched(path);
        self.options.read("get_config", ZPath::new(CONFIG), get)
    }
}

impl Reconfigure {
    /// Makes the change only if the membership has this version.
    #[doc(alias = "fromConfig")]
    pub fn from_version(mut self, version: i64) -> Self {
        self.from = Some(version);
        self
    }

    /// Applies the change exactly once, even if its reply is lost.
    ///
    /// Every attempt names the membership's version, which is read first unless you give one. So at
    /// most one attempt can be applied. If a later attempt is refused because the version has
    /// changed, the call succeeds provided that the members are now as asked for.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    fn run(self) -> Pending<Node> {
        let Self { options, change, from, once } = self;
        options.run("reconfig", ZPath::new(CONFIG), move |mut call, path| async move {
            if !once {
                return call.write(Fence::None, |it| it.reconfig(change.clone(), from)).await;
            }
            let read = |session: &Session| session.without_chroot().get(&path);
            let from = match from {
                Some(version) => version,
                None => {
                    call.repeat(Session::barrier).await?;
                    version_of(&call.repeat(read).await?)?
                }
            };
            match call.repeat(|session| session.reconfig(change.clone(), Some(from))).await {
                Err(error) if error.kind() == ErrorKind::BadVersion && error.may_have_written() => {
                    let now = call.repeat(read).await.map_err(|cause| cause.after(&error))?;
                    let is_as_asked =
                        Membership::parse(&now.data).is_ok_and(|members| members.reflects(&change));
                    if is_as_asked { Ok(now) } else { Err(error) }
                }
                result => result,
            }
        })
    }
}

fn version_of(config: &Node) -> Result<i64> {
    let membership = Membership::parse(&config.data)?;
    if membership.members.is_empty() {
        let detail = "the server is standalone, and not a member of an ensemble";
        return Err(Error::not_sent(ErrorKind::Unsupported, detail));
    }
    Ok(membership.version)
}
