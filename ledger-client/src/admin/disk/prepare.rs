//! Formatting a bookie, checking a new one, and bringing its cookies in line with its configuration.

use std::path::PathBuf;

use curator_framework::host;

use super::index::is_in_rocksdb;
use super::{BookieConfig, DiskError, directories};
use crate::admin::{Admin, AdminError, Cookie, CookieField, Directory, Safety};
use crate::{BookieId, Error, Result};

type Survey = Vec<(PathBuf, Directory)>;

/// How a format has left a bookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formatted {
    /// It has no cookie anywhere, and starts as a new bookie.
    New,
    /// Ledgers may still name it, so its cookie stays in ZooKeeper. That keeps it from starting
    /// empty and reporting that their entries do not exist. [Decommission](Admin::decommission) it
    /// to remove the cookie.
    StillNamed,
}

impl Admin {
    /// Erases a stopped bookie's data on this host, and deletes its cookie in ZooKeeper.
    ///
    /// # Errors
    ///
    /// Before anything is changed: [`AdminError::BookiesRunning`], or [`DiskError::Refused`] if its
    /// port is in use. If checked, also [`AdminError::BookieInUse`] while a ledger names it, and
    /// [`DiskError::Refused`] for a directory of another bookie or cluster.
    ///
    /// # Cancel safety
    ///
    /// If the call is interrupted, the bookie refuses to start on half-erased directories. Repeat
    /// the call.
    #[doc(alias = "bookieformat")]
    pub async fn format_bookie(&self, config: &BookieConfig, safety: Safety) -> Result<Formatted> {
        let (wanted, found) = self.survey_stopped(config).await?;
        for (path, directory) in found.iter().filter(|_| safety == Safety::Checked) {
            let owner = match directory.cookie().and_then(|cookie| wanted.difference(cookie)) {
                Some(CookieField::InstanceId) => "another cluster, or this one before a format",
                Some(CookieField::Bookie) => "a bookie with another id",
                _ => continue,
            };
            let reason = format!("{} is from {owner}, and may still be needed", path.display());
            return Err(refused(config, reason));
        }
        let formatted = match self.remove_cookie(&wanted.bookie, Safety::Checked).await {
            Ok(()) => Formatted::New,
            Err(Error::Admin(AdminError::BookieInUse { .. }) | Error::BadMetadata { .. })
                if safety == Safety::Forced =>
            {
                match self.create_cookie(&wanted, Safety::Checked).await {
                    Ok(()) | Err(Error::Admin(AdminError::CookieExists { .. })) => {}
                    Err(error) => return Err(error),
                }
                Formatted::StillNamed
            }
            Err(error) => return Err(error),
        };
        self.require_port_free(config).await?;
        let config = config.clone();
        blocking(move || directories::erase(&config)).await?;
        Ok(formatted)
    }

    /// Checks that a bookie can safely start as a new one. It changes nothing.
    ///
    /// # Errors
    ///
    /// [`AdminError::BookiesRunning`], [`AdminError::BookieInUse`] if a ledger names its id,
    /// [`AdminError::CookieExists`], or [`DiskError::Refused`] if a directory is not empty.
    #[doc(alias = "initbookie")]
    pub async fn check_new_bookie(&self, config: &BookieConfig) -> Result<()> {
        let (Cookie { bookie, .. }, found) = self.survey_stopped(config).await?;
        if let Some(ledger) = self.first_ledger_on(&bookie).await? {
            return Err(AdminError::BookieInUse { bookie, ledger }.into());
        }
        if let Some((path, _)) = found.iter().find(|(_, found)| *found != Directory::Empty) {
            return Err(refused(config, format!("{} is not empty", path.display())));
        }
        match self.registered_cookie(&bookie).await? {
            Some(_) => Err(AdminError::CookieExists { bookie }.into()),
            None => Ok(()),
        }
    }

    /// Rewrites a stopped bookie's cookies, on this host and in ZooKeeper, after its configuration
    /// has given it a new id or more ledger or index directories. Gives the old cookie, or `None`
    /// if the cookies were in order.
    ///
    /// # Errors
    ///
    /// Before anything is changed: [`AdminError::BookiesRunning`], or [`DiskError::Refused`] for
    /// any other difference, such as a directory that was removed or emptied.
    ///
    /// If checked, a new id is also refused while ledgers name the old id. To change it anyway,
    /// force the call and start the bookie. Then [rename it in the ledgers](Self::rename_bookie)
    /// promptly, because a bookie erases ledgers that do not name it.
    ///
    /// # Cancel safety
    ///
    /// The bookie starts only once all its cookies agree. Repeat the call. The cookie of the old id
    /// may then be left in ZooKeeper.
    #[doc(alias = "updatecookie")]
    pub async fn update_bookie_cookies(
        &self,
        config: &BookieConfig,
        safety: Safety,
    ) -> Result<Option<Cookie>> {
        let (wanted, found) = self.survey_stopped(config).await?;
        let (text, registered) = (wanted.encode()?, self.registered_cookie(&wanted.bookie).await?);
        let is_wanted = |cookie: &Cookie| wanted.difference(cookie).is_none();
        let mut cookies = found.iter().filter_map(|(_, directory)| directory.cookie());
        let Some(old) = cookies.find(|cookie| !is_wanted(cookie)).cloned() else {
            if registered.is_some() && wanted.refusals(registered.as_ref(), &found).is_empty() {
                return Ok(None);
            }
            let reason = "no directory has an older cookie to update; see `curatorctl doctor`";
            return Err(refused(config, reason));
        };
        check_change(&old, &wanted, &found).map_err(|reason| refused(config, reason))?;
        let is_old = |cookie: &Cookie| old.difference(cookie).is_none();
        // ZooKeeper is changed first, so a run that was cut short has left the new cookie there.
        if !registered.as_ref().is_some_and(is_wanted) {
            if !is_old(&self.cookie(&old.bookie).await?) {
                return Err(refused(config, "the cookie in ZooKeeper is not the one on the disks"));
            }
            if registered.is_some() && old.bookie != wanted.bookie {
                return Err(AdminError::CookieExists { bookie: wanted.bookie }.into());
            }
        }
        self.require_ledgers_unharmed(config, &old, safety).await?;

        self.survey_stopped(config).await?;
        match registered {
            Some(_) => self.update_cookie(&wanted, Safety::Checked).await?,
            None => self.create_cookie(&wanted, Safety::Checked).await?,
        }
        // Write the new directories first. Then an interrupted run always leaves an old cookie,
        // which tells the next run that there is work left.
        let mut order = found;
        order.sort_by_key(|(_, directory)| directory.cookie().is_some());
        blocking(move || {
            order.iter().try_for_each(|(path, _)| directories::write_cookie(path, &text))
        })
        .await?;
        // Remove the old id's cookie. A bookie looks for cookies under both its address and its
        // host name, and refuses to start if either differs.
        if old.bookie != wanted.bookie {
            self.remove_cookie(&old.bookie, Safety::Forced).await?;
        }
        Ok(Some(old))
    }

    async fn require_ledgers_unharmed(
        &self,
        config: &BookieConfig,
        old: &Cookie,
        safety: Safety,
    ) -> Result<()> {
        let (wanted, known) = (&config.cookie, old.clone());
        let is_db = blocking(move || Ok(known.directories().any(is_in_rocksdb))).await?;
        let moves_ledgers = is_db && !old.directories().eq(wanted.directories());
        let is_rename = old.bookie != wanted.bookie;
        if is_rename && let Some(ledger) = self.first_ledger_on(&wanted.bookie).await? {
            let reason = format!("its new id is taken, as ledger {ledger} names it");
            return Err(refused(config, reason));
        }
        let harm = if moves_ledgers {
            "DbLedgerStorage picks a ledger's directory by their number and order, so it would no \
             longer find its entries. Decommission the bookie first"
        } else if is_rename && safety == Safety::Checked {
            "a bookie erases the ledgers that do not name it. To rename it all the same, force \
             this, start it and run `curatorctl bookie rename` at once"
        } else {
            return Ok(());
        };
        let Some(ledger) = self.first_ledger_on(&old.bookie).await? else { return Ok(()) };
        Err(refused(config, format!("ledger {ledger} names {}, and {harm}", old.bookie)))
    }

    /// The cookie that the bookie expects, and what its directories hold. Fails if that bookie is
    /// running, or any bookie whose cookie is in those directories.
    async fn survey_stopped(&self, config: &BookieConfig) -> Result<(Cookie, Survey)> {
        let owned = config.clone();
        let found = blocking(move || directories::survey(&owned)).await?;
        let cookies = found.iter().filter_map(|(_, directory)| directory.cookie());
        for cookie in cookies.chain([&config.cookie]) {
            self.require_stopped(&cookie.bookie).await?;
        }
        self.require_port_free(config).await?;
        let instance_id = self.root().instance_id().await?;
        Ok((Cookie { instance_id, ..config.cookie.clone() }, found))
    }

    /// Fails if something listens on the bookie's port. A missing registration is not enough,
    /// because a bookie that has lost its ZooKeeper session still uses its disks.
    async fn require_port_free(&self, config: &BookieConfig) -> Result<()> {
        let address = &config.address;
        let connect = host::connect_by_name(address.host.as_str(), address.port);
        match tokio::time::timeout(self.cluster.settings.request_timeout, connect).await {
            Ok(Err(_)) => Ok(()),
            // A timeout counts as running too: a frozen bookie stops accepting connections once its
            // backlog is full.
            _ => Err(refused(config, format!("it may still be running, as {address} is in use"))),
        }
    }

    async fn registered_cookie(&self, bookie: &BookieId) -> Result<Option<Cookie>> {
        match self.cookie(bookie).await {
            Err(Error::Admin(AdminError::NoCookie { .. })) => Ok(None),
            cookie => cookie.map(Some),
        }
    }
}

/// Whether all that the bookie stored under the `old` cookie is still there under the `wanted` one.
fn check_change(old: &Cookie, wanted: &Cookie, found: &Survey) -> Result<(), String> {
    for field in [CookieField::InstanceId, CookieField::JournalDirs] {
        if old.field(field) != wanted.field(field) {
            return Err(format!("its {field} cannot change from {}", old.field(field).join(",")));
        }
    }
    for field in [CookieField::LedgerDirs, CookieField::IndexDirs] {
        let kept = wanted.field(field);
        if let Some(dropped) = old.field(field).into_iter().find(|path| !kept.contains(path)) {
            return Err(format!("its {field} must still have {dropped}"));
        }
    }
    for (path, directory) in found {
        let is_known = old.directories().any(|known| known == path);
        let problem = match directory {
            Directory::Marked { cookie, .. } if wanted.difference(cookie).is_none() => continue,
            Directory::Marked { cookie, .. } if is_known && old.difference(cookie).is_none() => {
                continue;
            }
            Directory::Empty if !is_known => continue,
            Directory::Empty => "is empty; with a cookie there, the bookie would deny its entries",
            _ if is_known => "has lost the bookie's cookie",
            _ => "is new to the bookie, and not empty",
        };
        return Err(format!("{} {problem}", path.display()));
    }
    Ok(())
}

fn refused(config: &BookieConfig, reason: impl Into<String>) -> Error {
    DiskError::Refused { bookie: config.bookie().clone(), reason: reason.into() }.into()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, DiskError> + Send + 'static,
) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(|_| Error::Shutdown)??)
}
