//! Java's DistributedLog and `ledger_client::dlog` share their streams.

mod sharing;
mod takeover;

use curator_test::{BookKeeper, PATIENCE, ZooKeeper, java, within};
use futures::{StreamExt, TryStreamExt};
use ledger_client::dlog::{Dlsn, LogStream, Namespace, Record, Records, Start, StreamWriter};
use ledger_client::{Curator, LedgerClient, Result};
use tests::JavaPeer;
use tokio::sync::{Mutex, MutexGuard, OnceCell};

/// Both clients on the stream `s` of a new namespace. The tests share one JVM.
struct Pair {
    java: MutexGuard<'static, JavaPeer>,
    uri: String,
    namespace: Namespace,
    stream: LogStream,
}

impl Pair {
    /// Java makes the namespace.
    async fn new() -> Self {
        static JAVA: OnceCell<Mutex<JavaPeer>> = OnceCell::const_new();
        let (java, cluster) = tokio::join!(
            JAVA.get_or_init(async || start_java().await.into()),
            BookKeeper::shared()
        );
        let (mut java, server) = (java.lock().await, ZooKeeper::shared().await);
        let hosts = server.connect_string();
        let uri = format!("distributedlog://{hosts}{}", server.unique_path());
        // A test that has failed may have left an answer unread.
        java.send(&["echo", &uri]);
        while java.try_answer().await.as_ref() != Ok(&uri) {}
        java.call(&["bind", &uri, &hosts, cluster.root()]).await;
        java.call(&["connect", &uri, "s"]).await;
        let namespace = connect(&uri, &hosts).await.unwrap();
        Self { java, uri, stream: namespace.stream("s").unwrap(), namespace }
    }

    /// Moves both clients to a stream, and gives Java new `settings`.
    async fn turn_to(&mut self, name: &str, settings: &[&str]) {
        self.java.call(&[&["connect", &self.uri, name], settings].concat()).await;
        self.stream = self.namespace.stream(name).unwrap();
    }

    /// Runs a command whose answer is records.
    async fn lines(&mut self, command: &[&str]) -> Vec<String> {
        self.java.call(command).await.lines().map(str::to_owned).collect()
    }

    /// Both clients find exactly these records in the stream.
    async fn assert_holds(&mut self, expected: &[String]) {
        assert_eq!(lines(self.stream.read(Start::Oldest)).await, expected);
        let count = expected.len().to_string();
        assert_eq!(self.lines(&["read", "1:0:0", &count]).await, expected);
        assert_eq!(self.java.call(&["count"]).await, count);
    }
}

async fn start_java() -> JavaPeer {
    let core =
        format!("org.apache.distributedlog:distributedlog-core:{}", java::bookkeeper_version());
    JavaPeer::start_in("dlog", &[&core], "DlogPeer", &[]).await
}

/// Opens a namespace through `hosts`, whichever servers its binding names.
async fn connect(uri: &str, hosts: &str) -> Result<Namespace> {
    let bookies = LedgerClient::builder().request_timeout(PATIENCE).operation_timeout(PATIENCE);
    let zk = Curator::builder(hosts).connection_timeout(PATIENCE).connect().await?;
    Namespace::connect_with(&uri.parse()?, bookies, |_| std::future::ready(Ok(zk.clone()))).await
}

/// A record as `DlogPeer.java` writes it.
fn line(record: Record) -> String {
    format!("{} {} {}", record.dlsn(), record.txid(), String::from_utf8_lossy(record.payload()))
}

fn dlsn(line: &str) -> Dlsn {
    line.split(' ').next().unwrap().parse().unwrap()
}

async fn lines(records: Records) -> Vec<String> {
    within("the read ends", records.map_ok(line).try_collect()).await.unwrap()
}

async fn next(records: &mut Records) -> String {
    line(within("a record comes", records.next()).await.unwrap().unwrap())
}

async fn write(writer: &StreamWriter, payload: &str) -> Result<String> {
    let append = writer.append(payload.to_owned());
    let txid = append.txid();
    Ok(format!("{} {txid} {payload}", append.await?))
}
