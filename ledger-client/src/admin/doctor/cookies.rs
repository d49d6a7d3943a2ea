//! Finding out whose cookies and directories these are, and whether that bookie would start.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{Diagnosis, Finding};
use crate::BookieId;
use crate::admin::{Cookie, CookieField, CookieSource, Directory, Refusal};

/// What a cluster knows of its bookies.
#[derive(Default)]
pub(super) struct Roster {
    /// The cluster's instance id. A very old cluster has none.
    pub(super) instance_id: Option<String>,
    pub(super) cookies: BTreeMap<BookieId, Cookie>,
    pub(super) running: BTreeSet<BookieId>,
}

/// A path that the user has named.
struct Given {
    path: PathBuf,
    holds: Directory,
    /// Whether the path is one of a bookie's directories. If not, it is a cookie file that lies
    /// elsewhere.
    is_directory: bool,
}

impl Given {
    fn read(path: &Path) -> Self {
        let current = if path.ends_with("VERSION") { path.parent().unwrap_or(path) } else { path };
        let directory = match current.parent() {
            Some(parent) if current.ends_with("current") => Some(parent),
            _ if current == path && !path.is_file() && !path.join("VERSION").exists() => Some(path),
            _ => None,
        };
        let holds = match directory {
            Some(directory) => Directory::read(directory),
            None => match Cookie::read(path) {
                Ok(cookie) => Directory::Marked { cookie, has_data: true },
                Err(error) => Directory::Damaged(error.to_string()),
            },
        };
        Self { path: directory.unwrap_or(path).into(), holds, is_directory: directory.is_some() }
    }

    /// Whether this is the directory that a cookie calls `named`. A relative name starts from the
    /// bookie's working directory, which is unknown, so only the end of the path is compared.
    fn is(&self, named: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let own = real(&self.path).unwrap_or_default();
        match named.is_absolute() {
            true => real(named).is_ok_and(|named| named == own),
            false => own.ends_with(named.strip_prefix(".").unwrap_or(named)),
        }
    }

    fn is_named_by(&self, cookie: &Cookie) -> bool {
        self.is_directory && cookie.directories().any(|named| self.is(named))
    }

    /// The bookie that would use this path, as far as the cookies tell.
    fn owner(&self, all: &[Self], roster: Option<&Roster>) -> Option<BookieId> {
        let own = self.holds.cookie();
        let beside = all.iter().filter_map(|given| given.holds.cookie());
        if let Some(cookie) = own.into_iter().chain(beside).find(|it| self.is_named_by(it)) {
            return Some(cookie.bookie.clone());
        }
        let registered = roster.into_iter().flat_map(|roster| &roster.cookies);
        let mut users = Vec::from_iter(registered.filter(|(_, it)| self.is_named_by(it)));
        // Bookies on different hosts often have the same paths.
        if users.len() > 1 {
            users.retain(|(bookie, _)| {
                roster.is_some_and(|roster| !roster.running.contains(bookie))
            });
        }
        match users[..] {
            [(bookie, _)] => Some(bookie.clone()),
            _ => own.map(|cookie| cookie.bookie.clone()),
        }
    }
}

impl Diagnosis {
    /// Judges the cookie that ZooKeeper has under the name `bookie`.
    pub(super) fn judge_registered(&mut self, bookie: &BookieId, cookie: &Cookie, roster: &Roster) {
        let instance_id = roster.instance_id.clone();
        let expected = Cookie { bookie: bookie.clone(), instance_id, ..cookie.clone() };
        match expected.refusals(Some(cookie), &[]).pop() {
            Some(refusal) => self.add(explain(refusal, &expected, Path::new(""))),
            None => self
                .passed
                .push(format!("the cookie of bookie {bookie} in ZooKeeper fits the cluster")),
        }
    }

    /// Judges `paths`, and the other directories of their bookies. This blocks.
    pub(super) fn judge_disks(
        &mut self,
        paths: &[PathBuf],
        bookie: Option<&BookieId>,
        roster: Option<&Roster>,
    ) {
        let all = Vec::from_iter(paths.iter().map(|path| Given::read(path)));
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for given in &all {
            match bookie.cloned().or_else(|| given.owner(&all, roster)) {
                Some(owner) => by_owner.entry(owner).or_default().push(given),
                None => self.add(unreadable(given)),
            }
        }
        for (owner, given) in by_owner {
            self.judge_bookie(owner, &given, roster);
        }
    }

    fn judge_bookie(&mut self, bookie: BookieId, given: &[&Given], roster: Option<&Roster>) {
        let registered = roster.and_then(|roster| roster.cookies.get(&bookie));
        let Some(model) = registered.or(given.iter().find_map(|given| given.holds.cookie())) else {
            return given.iter().for_each(|given| self.add(unreadable(given)));
        };
        let instance_id = roster.map_or(&model.instance_id, |roster| &roster.instance_id).clone();
        let expected = Cookie { bookie: bookie.clone(), instance_id, ..model.clone() };
        let mut directories =
            Vec::from_iter(given.iter().map(|it| (it.path.clone(), it.holds.clone())));
        // If a given directory is at the very path that the cookie names, we are on the bookie's
        // host. Its other directories can then be examined too.
        let named = BTreeSet::from_iter(expected.directories().filter(|path| path.is_absolute()));
        if named.iter().any(|path| given.iter().any(|it| it.is_directory && it.is(path))) {
            let others = named.into_iter().filter(|path| !given.iter().any(|it| it.is(path)));
            directories.extend(others.map(|path| (path.to_owned(), Directory::read(path))));
        }

        let mut findings = Vec::new();
        let is_running = roster.is_some_and(|roster| roster.running.contains(&bookie));
        for (directory, holds) in &directories {
            if matches!(holds, Directory::Marked { has_data: false, .. }) && !is_running {
                let (bookie, directory) = (bookie.clone(), directory.clone());
                findings.push(Finding::CookieAlone { bookie, directory });
            }
        }
        // Without a cluster, the disks can only be compared with each other.
        let twin = if roster.is_some() { registered } else { Some(&expected) };
        for refusal in expected.refusals(twin, &directories) {
            // The advice for an unregistered cookie is to register it, which lets the bookie start.
            // Leave that finding out if the directories have other problems.
            if refusal != Refusal::Unregistered || findings.is_empty() {
                findings.push(explain(refusal, &expected, &given[0].path));
            }
        }
        if roster.is_none() && expected.instance_id.is_none() {
            let (bookie, place) = (bookie.clone(), CookieSource::File(given[0].path.clone()));
            findings.push(Finding::InstanceIdMissing { bookie, place, cluster: None });
        }
        for given in given.iter().filter(|it| it.is_directory && !it.is_named_by(&expected)) {
            let (bookie, directory) = (bookie.clone(), given.path.clone());
            findings.push(Finding::DirectoryUnknown { bookie, directory });
        }

        if findings.iter().any(|finding| matches!(finding, Finding::CookieAlone { .. })) {
            // Drop `BookieStopped`. Its advice is to start the bookie, which is unsafe here.
            self.findings.retain(|it| *it != Finding::BookieStopped { bookie: bookie.clone() });
        }
        let marked = directories.iter().filter(|(_, holds)| holds.cookie().is_some());
        for (path, _) in marked.filter(|_| findings.is_empty()) {
            let verdict = match roster {
                Some(_) => "fits the cluster",
                None => "is sound, with no cluster to compare it to",
            };
            self.passed.push(format!(
                "the cookie in {} is that of bookie {bookie}, and {verdict}",
                path.display()
            ));
        }
        findings.into_iter().for_each(|finding| self.add(finding));
    }
}

fn unreadable(given: &Given) -> Finding {
    let cause = match &given.holds {
        Directory::Damaged(cause) => cause.clone(),
        _ => format!("{} has no cookie, and no bookie is known to use it", given.path.display()),
    };
    Finding::CookieUnreadable { place: CookieSource::File(given.path.clone()), cause }
}

/// Turns a refusal into a finding. `first` is a path at which the bookie's cookie can be found.
fn explain(refusal: Refusal, expected: &Cookie, first: &Path) -> Finding {
    let (bookie, cluster) = (expected.bookie.clone(), expected.instance_id.clone());
    match refusal {
        Refusal::Differs { place, field: CookieField::InstanceId, found } => {
            match found.instance_id {
                Some(found) => Finding::InstanceIdDiffers { bookie, place, found, cluster },
                None => Finding::InstanceIdMissing { bookie, place, cluster },
            }
        }
        Refusal::Differs { place, field, found } => {
            let [found, expected] = [&found, expected].map(|it| it.field(field).join(","));
            Finding::CookieDiffers { bookie, place, field, found, expected }
        }
        Refusal::Emptied(directory) => Finding::DiskEmptied { bookie, directory },
        Refusal::Unmarked(directory) => {
            Finding::CookieDamaged { bookie, directory, cause: "it has files and no cookie".into() }
        }
        Refusal::Damaged(directory, cause) => Finding::CookieDamaged { bookie, directory, cause },
        Refusal::Unregistered => Finding::CookieUnregistered { bookie, directory: first.into() },
    }
}
