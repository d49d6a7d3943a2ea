//! Embedded bookies, each as a simulated process.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use curator_client::{Client, CreateMode, NewNode, host};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::ensemble::PORT as ZOOKEEPER_PORT;
use super::net::ip;
use super::process::ProcessContext;
use super::socket::Socket;
use super::{Node, Sim, Simulation};
use crate::Layout;
use crate::bookie::{Behaviour, BookieServer, Loss, Membership};
use crate::metadata::Metadata;

const PORT: u16 = 3181;

pub(super) struct Bookie {
    pub(super) id: String,
    pub(super) node: usize,
    pub(super) server: BookieServer,
}

/// Formats the cluster's root and starts its bookies. Returns when all have registered.
pub(super) async fn start(sim: &Sim) {
    let settings = &sim.0.settings;
    let servers = sim.servers().into_iter().map(|it| (ip(it.id), ZOOKEEPER_PORT).into()).collect();
    let metadata =
        Metadata { servers, root: Simulation::LEDGER_ROOT.into(), layout: Layout::Hierarchical };
    format(sim, &metadata).await.expect("no fault has begun");
    let (ready, mut registered) = mpsc::unbounded_channel();
    for number in 0..settings.bookies {
        let host = format!("bookie-{number}");
        let membership = Membership {
            metadata: metadata.clone(),
            id: format!("{host}:{PORT}"),
            host: host.clone(),
            port: PORT,
            session_timeout: 10 * settings.tick,
            collect_every: Duration::from_secs(60),
        };
        let queue = settings.bookie_queue;
        let server =
            BookieServer::new(Behaviour { adds: queue, reads: queue, ..Behaviour::default() });
        let (id, own, ready) = (membership.id.clone(), server.clone(), ready.clone());
        let has_run = Rc::new(Cell::new(false));
        let Node { id: node, .. } = sim.spawn(&host, move || {
            if has_run.replace(true) {
                // A real bookie acknowledges a fence before it is on disk, so a crash may lose it.
                own.restart(Loss { unsynced: true, fences: fastrand::bool() });
            }
            run(own.clone(), membership.clone(), ready.clone())
        });
        sim.0.bookies.borrow_mut().push(Bookie { id, node, server });
    }
    for _ in 0..settings.bookies {
        registered.recv().await;
    }
}

async fn format(sim: &Sim, metadata: &Metadata) -> curator_client::Result<()> {
    let client = Client::builder(sim.connect_string()).connect().await?;
    for (path, data) in metadata.nodes(&host::unique_id()) {
        let mut node = NewNode::new(&path, CreateMode::Persistent)?;
        node.data = data.into();
        client.session().create(node).await?;
    }
    client.close().await;
    Ok(())
}

async fn run(server: BookieServer, membership: Membership, ready: mpsc::UnboundedSender<()>) {
    let (inside, serving) = (ProcessContext::current().expect("this is a process"), server.clone());
    spawn_local(async move {
        loop {
            spawn_local(serving.clone().serve(Socket::accept(inside.clone(), PORT).await));
        }
    });
    let problem = membership.run(&server, || _ = ready.send(())).await;
    panic!("{} cannot run: {problem}", membership.id);
}
