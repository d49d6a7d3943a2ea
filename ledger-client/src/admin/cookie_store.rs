//! Reading and changing the cookies in ZooKeeper.

use curator_framework::ErrorKind;

use super::{Admin, AdminError, Cookie, Safety};
use crate::metadata::get_fresh;
use crate::{BookieId, Error, Result};

impl Admin {
    /// A bookie's cookie in ZooKeeper.
    ///
    /// # Errors
    ///
    /// [`AdminError::NoCookie`] or [`AdminError::BadCookie`].
    #[doc(alias = "cookie_get")]
    pub async fn cookie(&self, bookie: &BookieId) -> Result<Cookie> {
        let path = self.cookie_path(bookie);
        let node = get_fresh(&self.cluster.zk, &path).await?.ok_or_else(|| no_cookie(bookie))?;
        Cookie::decode_from(&path, &node.data)
    }

    /// Stores the cookie of a bookie that has none.
    ///
    /// # Errors
    ///
    /// [`AdminError::CookieExists`] if it has another. If checked, [`AdminError::WrongInstance`] for
    /// the cookie of another cluster.
    #[doc(alias = "cookie_create")]
    pub async fn create_cookie(&self, cookie: &Cookie, safety: Safety) -> Result<()> {
        let data = self.checked_cookie(cookie, safety).await?;
        let path = self.cookie_path(&cookie.bookie);
        match self.create_on(&self.cluster.zk, &path, data).await?.idempotent().await {
            Err(error) if error.kind() == ErrorKind::NodeExists => {
                Err(AdminError::CookieExists { bookie: cookie.bookie.clone() }.into())
            }
            created => Ok(created.map(drop)?),
        }
    }

    /// Replaces a bookie's cookie in ZooKeeper. The copies on its disks are the caller's to change.
    ///
    /// # Errors
    ///
    /// [`AdminError::NoCookie`]. If checked, [`AdminError::WrongInstance`] or
    /// [`AdminError::BookiesRunning`].
    #[doc(alias = "cookie_update")]
    pub async fn update_cookie(&self, cookie: &Cookie, safety: Safety) -> Result<()> {
        let data = self.checked_cookie(cookie, safety).await?;
        if safety == Safety::Checked {
            self.require_stopped(&cookie.bookie).await?;
        }
        let set = self.cluster.zk.set(self.cookie_path(&cookie.bookie), data);
        match set.uncompressed().idempotent().await {
            Err(error) if error.kind() == ErrorKind::NoNode => Err(no_cookie(&cookie.bookie)),
            set => Ok(set.map(drop)?),
        }
    }

    /// Deletes a bookie's cookie, after which it may start with empty disks.
    ///
    /// # Errors
    ///
    /// [`AdminError::NoCookie`]. If checked, [`AdminError::BookiesRunning`], or
    /// [`AdminError::BookieInUse`] while any ledger names the bookie.
    #[doc(alias = "cookie_delete")]
    pub async fn delete_cookie(&self, bookie: &BookieId, safety: Safety) -> Result<()> {
        let path = self.cookie_path(bookie);
        get_fresh(&self.cluster.zk, &path).await?.ok_or_else(|| no_cookie(bookie))?;
        self.remove_cookie(bookie, safety).await
    }

    /// Deletes the cookie, if there is one.
    pub(super) async fn remove_cookie(&self, bookie: &BookieId, safety: Safety) -> Result<()> {
        if safety == Safety::Checked {
            self.require_unused(bookie).await?;
        }
        Ok(self.cluster.zk.delete(self.cookie_path(bookie)).quiet().await?)
    }

    async fn require_unused(&self, bookie: &BookieId) -> Result<()> {
        // Checking all ledgers can take long. If the bookie becomes writable in that time, however
        // briefly, it can join a ledger that has already been checked. So watch its registration
        // throughout.
        let registration = self.path(format_args!("available/{bookie}"));
        let (_, registered) = self.cluster.zk.exists(registration).watched().await?;
        let check = async {
            self.require_stopped(bookie).await?;
            if let Some(ledger) = self.first_ledger_on(bookie).await? {
                return Err(AdminError::BookieInUse { bookie: bookie.clone(), ledger }.into());
            }
            self.require_stopped(bookie).await
        };
        tokio::select! {
            biased;
            event = registered => {
                event?;
                Err(AdminError::BookiesRunning { bookies: vec![bookie.clone()] }.into())
            }
            checked = check => checked,
        }
    }

    async fn checked_cookie(&self, cookie: &Cookie, safety: Safety) -> Result<String> {
        let (data, found) = (cookie.encode()?, self.root().instance_id().await?);
        if safety == Safety::Checked && found != cookie.instance_id {
            let (root, expected) = (self.cluster.root.clone(), cookie.instance_id.clone());
            return Err(AdminError::WrongInstance { root, expected, found }.into());
        }
        Ok(data)
    }

    fn cookie_path(&self, bookie: &BookieId) -> String {
        self.path(format_args!("cookies/{bookie}"))
    }
}

fn no_cookie(bookie: &BookieId) -> Error {
    AdminError::NoCookie { bookie: bookie.clone() }.into()
}
