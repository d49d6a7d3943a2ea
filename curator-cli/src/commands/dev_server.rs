//! `dev-server`.

use clap::Args;
use curator_test::ZooKeeper;
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
pub(crate) struct DevServer {
    /// The port on 127.0.0.1; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 2181)]
    port: u16,
}

impl DevServer {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let server = ZooKeeper::embedded_on(self.port).map_err(|error| {
            Failure::new(Exit::Failed, format!("{error}; --port 0 picks a free port"))
        })?;
        let connect = server.connect_string();
        context.out.note("this server is for tests and trying things out: its data ends with it");
        context.out.print(&connect, json!({ "connect": connect }))?;
        std::future::pending().await
    }
}
