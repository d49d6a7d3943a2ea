//! DistributedLog's streams, with no Java. `tests/tests/interop/dlog` has both sides.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod basics;
mod damage;
mod faults;

use curator_test::{BookKeeper, PATIENCE, ZooKeeper, within};
use futures::{StreamExt, TryStreamExt};
use ledger_client::dlog::{DlogError, Dlsn, LogStream, Namespace, Records, Start};
use ledger_client::{Curator, Error, Result};

use crate::support::patient;

/// A new namespace on the shared cluster, and its stream `s`.
async fn new_stream() -> (Namespace, LogStream) {
    let server = ZooKeeper::shared().await;
    let namespace =
        create(server, BookKeeper::shared().await, &server.unique_path()).await.unwrap();
    (namespace.clone(), namespace.stream("s").unwrap())
}

async fn create(server: &ZooKeeper, cluster: &BookKeeper, path: &str) -> Result<Namespace> {
    let uri = format!("distributedlog://{}{path}", server.connect_string()).parse()?;
    Namespace::create_with(&uri, &cluster.uri().parse()?, patient(), session).await
}

async fn session(hosts: String) -> Result<Curator> {
    Ok(Curator::builder(hosts).connection_timeout(PATIENCE).connect().await?)
}

/// Writes a completed segment for each word, with an entry for each of its letters.
async fn fill(stream: &LogStream, words: &[&str]) -> Vec<Dlsn> {
    let (writer, mut places) = (stream.writer().await.unwrap(), Vec::new());
    for word in words {
        for letter in word.chars() {
            places.push(writer.append(letter.to_string()).await.unwrap());
        }
        writer.roll().await.unwrap();
    }
    writer.close().await.unwrap();
    places
}

/// The payloads, joined.
async fn text(records: Records) -> Result<String> {
    let payloads = records.map_ok(|record| String::from_utf8_lossy(record.payload()).into_owned());
    within("the read ends", payloads.try_collect()).await
}

async fn all(stream: &LogStream) -> String {
    text(stream.read(Start::Oldest)).await.unwrap()
}

async fn next(records: &mut Records) -> Result<String> {
    let record = within("a record comes", records.next()).await.expect("the reader goes on")?;
    Ok(String::from_utf8_lossy(record.payload()).into_owned())
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(result: Result<T>) -> DlogError {
    match result.unwrap_err().reason() {
        Error::Dlog(refusal) => refusal.clone(),
        other => panic!("{other}"),
    }
}

fn node(stream: &LogStream, name: &str) -> String {
    format!("{}/<default>/{name}", stream.path())
}
