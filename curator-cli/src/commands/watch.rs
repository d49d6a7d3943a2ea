//! `watch`.

use clap::Args;
use curator_recipes::ZPath;
use curator_recipes::cache::{Cache, CacheEvent, Entry, Status};
use futures::StreamExt;
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, bytes_json};
use crate::parse;

#[derive(Args)]
pub(crate) struct Watch {
    #[arg(value_parser = parse::path)]
    path: ZPath,

    /// Watch everything below it too
    #[arg(long, short)]
    recursive: bool,
}

impl Watch {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let zk = context.zookeeper().await?;
        let cache = if self.recursive {
            Cache::tree(&zk, &self.path)
        } else {
            Cache::node(&zk, &self.path)
        };
        context.out.until_stdout_closes(follow(cache.await?, &context.out)).await
    }
}

async fn follow(cache: Cache, out: &Output) -> Result {
    let (snapshot, mut events) = cache.changes();
    if snapshot.is_empty() {
        out.note(format_args!("{} does not exist; waiting for it", cache.path()));
    }
    snapshot.faults().for_each(|fault| out.note(fault));
    snapshot.iter().try_for_each(|entry| print(out, "current", entry, Some(entry.value())))?;
    drop(snapshot);
    while let Some(event) = events.next().await {
        match event {
            CacheEvent::Created(entry) => print(out, "created", &entry, Some(entry.value()))?,
            CacheEvent::Changed { new, .. } => print(out, "changed", &new, Some(new.value()))?,
            CacheEvent::Deleted(entry) => print(out, "deleted", &entry, None)?,
            CacheEvent::Failed(error) => out.note(error),
            CacheEvent::Status(Status::Stale) => {
                out.note("not in contact with the servers; the output may be out of date")
            }
            CacheEvent::Status(Status::InSync) => out.note("up to date again"),
            CacheEvent::Lagged => {
                out.note("the output is read too slowly; some changes are merged")
            }
            _ => {}
        }
    }
    Err(Failure::new(Exit::Failed, "the client has closed"))
}

fn print(out: &Output, event: &str, entry: &Entry, data: Option<&[u8]>) -> Result {
    let mut line = format!("{event}\t{}\t", entry.path()).into_bytes();
    for &byte in data.unwrap_or_default() {
        match byte {
            b'\n' | b'\r' | b'\\' => line.extend(byte.escape_ascii()),
            _ => line.push(byte),
        }
    }
    out.line(&line, || {
        json!({
            "event": event,
            "path": **entry.path(),
            "data": data.map(bytes_json),
            "version": entry.stat().version,
        })
    })
}
