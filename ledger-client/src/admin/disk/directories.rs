//! Inspecting and erasing a bookie's directories, and writing their cookies. All of this blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::{BookieConfig, DiskError, Result};
use crate::admin::Directory;

pub(super) fn survey(config: &BookieConfig) -> Result<Vec<(PathBuf, Directory)>> {
    let look = |path: &Path| {
        if path.is_relative() && !path.exists() {
            let reason = "no such directory here; go to the directory that the bookie starts in";
            return Err(DiskError::at(path)(io::Error::new(ErrorKind::NotFound, reason)));
        }
        Ok((path.into(), Directory::read(path)))
    };
    config.directories().map(look).collect()
}

/// Erases what the bookie has stored. Whatever else lies in its directories stays.
pub(super) fn erase(config: &BookieConfig) -> Result<()> {
    let folders: Vec<_> = config.directories().map(|path| path.join("current")).collect();
    // Delete the cookies first, so that the bookie refuses to start if the erasing is interrupted.
    for cookie in folders.iter().map(|folder| folder.join("VERSION")) {
        unless_absent(fs::remove_file(&cookie)).map_err(DiskError::at(&cookie))?;
    }
    let cache = config.cache.as_ref().map(|path| path.join("metadata-cache"));
    let mut folders = folders.iter().chain(&cache);
    folders.try_for_each(|folder| empty(folder).map_err(DiskError::at(folder)))
}

/// Deletes everything in `folder`. The folder itself stays, because it may be a link or a mount
/// point.
fn empty(folder: &Path) -> io::Result<()> {
    for file in unless_absent(folder.read_dir())?.into_iter().flatten() {
        let file = file?;
        match file.file_type()?.is_dir() {
            true => fs::remove_dir_all(file.path())?,
            false => fs::remove_file(file.path())?,
        }
    }
    Ok(())
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Replaces a directory's cookie, wholly or not at all.
pub(super) fn write_cookie(directory: &Path, cookie: &str) -> Result<()> {
    let folder = directory.join("current");
    let write = || {
        fs::create_dir_all(&folder)?;
        // Write the draft outside `current`. If a crash left it in there, the bookie would take it
        // for data.
        let draft = directory.join("VERSION.new");
        let mut file = File::create(&draft)?;
        file.write_all(cookie.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, folder.join("VERSION"))?;
        File::open(&folder)?.sync_all()
    };
    write().map_err(DiskError::at(&folder))
}
