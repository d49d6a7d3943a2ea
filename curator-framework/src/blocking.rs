//! The client for programs that have no async runtime.
//!
//! ```
//! use curator_framework::blocking::Curator;
//!
//! # fn main() -> curator_framework::Result<()> {
//! # let server = curator_test::ZooKeeper::embedded();
//! # let connect_string = server.connect_string();
//! let zk = Curator::connect(connect_string)?;
//! zk.create("/rate", "5")?;
//! assert_eq!(zk.get("/rate")?.data, "5");
//!
//! // Every builder of the async API can be waited for.
//! zk.wait(zk.as_async().create("/limits/daily").data("9").with_parents())?;
//! # Ok(())
//! # }
//! ```

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use tokio::runtime::{self, Handle};
use tokio_util::sync::CancellationToken;

use crate::{
    Children, Created, CuratorBuilder, Error, ErrorKind, IntoData, Node, Outcome, Result, Stat,
    Version,
};

/// A [`Curator`](crate::Curator) whose calls block. A thread of its own keeps the session alive.
///
/// Clones share the session, and blocking recipes and guards hold clones too. Dropping the last
/// clone closes the client and waits until it is closed. So a program that returns from `main`
/// leaves no lock behind.
///
/// # Panics
/// Its calls panic inside an async runtime, which they would stall.
#[derive(Clone, Debug)]
pub struct Curator {
    zk: crate::Curator,
    worker: Arc<Worker>,
}

#[derive(Debug)]
struct Worker {
    runtime: Handle,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.cancel();
        // A callback on the worker's own thread may drop the last handle, and a thread cannot join
        // itself.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
            && thread.join().is_err()
        {
            tracing::error!("the client's thread panicked");
        }
    }
}

impl CuratorBuilder {
    /// As [`connect`](Self::connect), for a program that has no async runtime.
    ///
    /// # Errors
    /// Those of [`connect`](Self::connect), or [`ErrorKind::Closed`] if no thread can be started.
    pub fn connect_blocking(self) -> Result<Curator> {
        let failed = || Error::new(ErrorKind::Closed, Outcome::NotSent);
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| failed().with_source(cause))?;
        let (handle, stop) = (runtime.handle().clone(), CancellationToken::new());
        let (sender, connected) = mpsc::channel();
        let stopped = stop.clone().cancelled_owned();
        let serve = move || {
            runtime.block_on(async {
                let zk = self.connect().await;
                _ = sender.send(zk.clone());
                stopped.await;
                if let Ok(zk) = zk {
                    zk.close().await;
                }
            });
            // A name look-up that hangs must not hold up the program's exit.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name("curator".into()).spawn(serve);
        let thread = Some(thread.map_err(|cause| failed().with_source(cause))?);
        let worker = Arc::new(Worker { runtime: handle, stop, thread });
        Ok(Curator { zk: connected.recv().map_err(|_| failed())??, worker })
    }
}

impl Curator {
    /// Connects with the default settings. For others, see [`CuratorBuilder::connect_blocking`].
    pub fn connect(connect_string: impl AsRef<str>) -> Result<Self> {
        crate::Curator::builder(connect_string).connect_blocking()
    }

    /// The async client underneath, whose builders and futures [`wait`](Self::wait) runs.
    pub fn as_async(&self) -> &crate::Curator {
        &self.zk
    }

    /// Blocks until `call` has ended.
    ///
    /// Methods such as `send` and `commit` start their work as soon as they are called, and need
    /// the client's runtime for that. Call them inside an `async` block, and pass the block.
    pub fn wait<F: IntoFuture>(&self, call: F) -> F::Output {
        self.worker.runtime.block_on(async { call.await })
    }

    /// Creates a persistent node. See [`Curator::create`](crate::Curator::create).
    pub fn create(&self, path: impl AsRef<str>, data: impl IntoData) -> Result<Created> {
        self.wait(self.zk.create(path).data(data))
    }

    /// See [`Curator::ensure_path`](crate::Curator::ensure_path).
    pub fn ensure_path(&self, path: impl AsRef<str>) -> Result<()> {
        self.wait(self.zk.ensure_path(path))
    }

    /// See [`Curator::exists`](crate::Curator::exists).
    pub fn exists(&self, path: impl AsRef<str>) -> Result<Option<Stat>> {
        self.wait(self.zk.exists(path))
    }

    /// See [`Curator::get`](crate::Curator::get).
    pub fn get(&self, path: impl AsRef<str>) -> Result<Node> {
        self.wait(self.zk.get(path))
    }

    /// See [`Curator::children`](crate::Curator::children).
    pub fn children(&self, path: impl AsRef<str>) -> Result<Children> {
        self.wait(self.zk.children(path))
    }

    /// See [`Curator::set`](crate::Curator::set).
    pub fn set(&self, path: impl AsRef<str>, data: impl IntoData) -> Result<Stat> {
        self.set_if(path, data, Version::Any)
    }

    /// Sets the data of a node that has this version.
    pub fn set_if(
        &self,
        path: impl AsRef<str>,
        data: impl IntoData,
        version: impl Into<Version>,
    ) -> Result<Stat> {
        self.wait(self.zk.set(path, data).version(version))
    }

    /// See [`Curator::delete`](crate::Curator::delete).
    pub fn delete(&self, path: impl AsRef<str>) -> Result<()> {
        self.wait(self.zk.delete(path))
    }

    /// See [`Transaction::commit`](crate::Transaction::commit).
    pub fn commit(&self, transaction: crate::Transaction) -> Result<Vec<crate::OpResult>> {
        self.wait(async { transaction.commit().await })
    }

    /// See [`Curator::close`](crate::Curator::close).
    pub fn close(&self) {
        self.wait(self.zk.close());
    }
}
