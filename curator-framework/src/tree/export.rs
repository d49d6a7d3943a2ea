//! Writes a tree as lines of text.

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use super::acl::hides_hash;
use super::contents::Contents;
use super::format;
use crate::{Curator, Error, ErrorKind, Result, ZPath};

/// The [`Contents`] of the tree at `path` as lines of text, without their line breaks.
///
/// ```text
/// {"curator_tree":1}
/// {"path":"/","acl":["world:anyone:cdrwa"],"data":""}
/// {"path":"/key","acl":["sasl:bob:r"],"data":{"base64":"AP8="}}
/// {"nodes":2}
/// ```
///
/// Paths are relative to `path`. The text is ASCII, so an editor that changes the encoding does not
/// damage it. The last line is written only if nothing failed. An [`Import`](super::Import) refuses
/// a file without that line, so a partial export cannot be imported by mistake.
///
/// # Errors
/// [`ErrorKind::NoAuth`] for a node that may not be read, or whose `digest` hashes the server hides.
pub fn export(zk: &Curator, path: impl AsRef<str>) -> BoxStream<'static, Result<String>> {
    let (entries, top) = (Contents::of(zk, &path).0, ZPath::new(path));
    let lines = stream::try_unfold(Some((entries, top, 0)), |state| async {
        let Some((mut entries, top, nodes)) = state else { return Ok(None) };
        let Some(entry) = entries.try_next().await? else {
            return Ok(Some((vec![format::trailer(nodes)], None)));
        };
        if hides_hash(&entry.acl) {
            let detail = "the server hides the password hashes in its ACL, so a copy would lock its \
                          users out; log in as a user with the permission `a`, or as the super user";
            return Err(
                Error::not_sent(ErrorKind::NoAuth, detail).with_path(top?.join(&entry.path))
            );
        }
        let header = (nodes == 0).then(format::header);
        let lines = header.into_iter().chain([format::encode(&entry)]).collect();
        Ok(Some((lines, Some((entries, top, nodes + 1)))))
    });
    super::flatten(lines).fuse().boxed()
}
