//! The process around a Rust client: its log, its orders and its panics.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::{fs, io, panic, thread};

use tests::trial::Result;
use tests::trial::history::{self, Event, Recorder};
use tests::trial::worker::{self, Order};
use tokio::sync::mpsc;
use tracing_subscriber::fmt::format::Writer;

use crate::load::Load;

#[derive(Debug, clap::Args)]
pub(crate) struct Settings {
    name: String,
    servers: String,
    ledger_root: String,
    load: Load,
    folder: PathBuf,
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let Settings { name, servers, ledger_root, load, folder } = settings;
    let clock: fn(&mut Writer<'_>) -> std::fmt::Result = |line| write!(line, "{}", history::now());
    tracing_subscriber::fmt().with_writer(io::stderr).with_timer(clock).init();
    // The runtime would swallow the panic of a task.
    let witness = Recorder::open(&folder, &name)?;
    panic::set_hook(Box::new(move |panic| witness.record(Event::Broke(panic.to_string()))));
    let (sender, orders) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(io::Result::ok);
        let mut orders = lines.map_while(|line| serde_json::from_str::<Order>(&line).ok());
        orders.try_for_each(|order| sender.send(order))
    });
    let history = Recorder::open(&folder, &name)?;
    worker::run(load.plan(&ledger_root), &servers, history, orders, open_sockets).await
}

fn open_sockets() -> Result<usize> {
    let files = fs::read_dir("/dev/fd")?.filter_map(|file| fs::metadata(file.ok()?.path()).ok());
    Ok(files.filter(|file| file.file_type().is_socket()).count())
}
