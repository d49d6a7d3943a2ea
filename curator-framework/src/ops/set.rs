//! Setting a node's data.

use super::make_namespace;
use crate::call::{Call, Fence, Options, awaitable, once_options};
use crate::once::Once;
use crate::schema::Access;
use crate::{
    Bytes, Curator, ErrorKind, IntoData, Op, Pending, Receipts, Result, Session, Stat, Version,
    ZPath,
};

impl Curator {
    /// Replaces a node's data.
    #[doc(alias = "setData")]
    pub fn set(&self, path: impl AsRef<str>, data: impl IntoData) -> Set {
        Set {
            options: Options::new(self),
            path: ZPath::new(path),
            data: data.into_data(),
            version: Version::Any,
            once: false,
            receipts: None,
            compressed: None,
        }
    }
}

/// The builder of [`Curator::set`].
///
/// If the reply is lost, the outcome is unknown, unless the set is applied [`once`](Self::once). A
/// set that names a [`version`](Self::version) is sent again. It then succeeds if the first copy
/// was not applied, and otherwise its outcome stays unknown.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Set {
    options: Options,
    path: Result<ZPath>,
    data: Bytes,
    version: Version,
    once: bool,
    receipts: Option<Receipts>,
    compressed: Option<bool>,
}

awaitable!(Set => Stat);

impl Set {
    once_options!();

    /// Sets the data only if the node has this version.
    pub fn version(self, version: impl Into<Version>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// Java Curator's name for [`once`](Self::once).
    pub fn idempotent(self) -> Self {
        self.once()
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
        let Self { options, path, data, version, once, receipts, compressed } = self;
        options.run("set", path, move |mut call, path| async move {
            call.check(&path, Access::Set(&data))?;
            let data = call.zk.pack(&path, data, compressed)?;
            let once = once.then(|| Once::new(receipts, &path));
            loop {
                match set(&mut call, &path, &data, version, once.as_ref()).await {
                    Err(error) if error.kind() == ErrorKind::NoNode && path.is_root() => {
                        make_namespace(&call, error).await?;
                    }
                    result => return result,
                }
            }
        })
    }
}

pub(super) async fn set(
    call: &mut Call,
    path: &ZPath,
    data: &Bytes,
    version: Version,
    once: Option<&Once>,
) -> Result<Stat> {
    let op = Op::Set(path.clone(), data.clone(), version);
    if let Some(commit) = call.once_if(&op, once).await? {
        return commit.stat(call, op).await;
    }
    let send = |session: &Session| session.set(path, data.clone(), version);
    match version {
        Version::Any => call.write(Fence::None, send).await,
        Version::Exactly(_) => call.write_versioned(path, send).await,
    }
}
