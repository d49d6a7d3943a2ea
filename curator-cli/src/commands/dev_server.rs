//! `dev-server`.

use clap::{Args, value_parser};
use curator_test::{BookKeeper, BookKeeperBuilder, ZooKeeper};
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
pub(crate) struct DevServer {
    /// ZooKeeper's port on 127.0.0.1; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 2181)]
    port: u16,

    /// How many bookies to run as well, under /ledgers; ledgers and logs need 3 by default
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(u8).range(0..=BookKeeperBuilder::MAX_BOOKIES as i64))]
    bookies: u8,
}

impl DevServer {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let server = ZooKeeper::embedded_on(self.port).map_err(|error| {
            Failure::new(Exit::Failed, format!("{error}; --port 0 picks a free port"))
        })?;
        let cluster = self.start_bookies(&server).await?;
        let connect = server.connect_string();
        context.out.note("this server is for tests and trying things out: its data ends with it");
        match cluster.as_ref().map(BookKeeper::uri) {
            None => context.out.print(&connect, json!({ "connect": connect }))?,
            Some(uri) => {
                let json = json!({ "connect": connect, "ledger_uri": uri });
                context.out.document(format!("{connect}\n{uri}\n").as_bytes(), || json)?;
            }
        }
        std::future::pending().await
    }

    async fn start_bookies(&self, server: &ZooKeeper) -> Result<Option<BookKeeper>> {
        if self.bookies == 0 {
            return Ok(None);
        }
        let builder =
            BookKeeper::builder().embedded().bookies(self.bookies.into()).root("/ledgers");
        let started = builder.try_start(server).await;
        started.map(Some).map_err(|error| Failure::new(Exit::Failed, error.to_string()))
    }
}
