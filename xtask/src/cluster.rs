use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::task::Poll;

use clap::builder::RangedI64ValueParser;
use curator_test::{BookKeeper, BookKeeperBuilder, ZooKeeper, ZooKeeperBuilder, java};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{self, SignalKind};

use crate::{Result, cargo, setup};

#[derive(Debug, clap::Args)]
pub(crate) struct Cluster {
    /// How many ZooKeeper servers to start
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    #[arg(value_parser = count(1, ZooKeeperBuilder::MAX_SERVERS))]
    zookeepers: usize,
    /// How many bookies to start
    #[arg(long, value_name = "N", default_value_t = 3, allow_negative_numbers = true)]
    #[arg(value_parser = count(0, BookKeeperBuilder::MAX_BOOKIES))]
    bookies: usize,
    /// Runs with CURATOR_CONNECT, CURATOR_LEDGER_URI and CURATOR_SERVER_CLASSPATH set; without a
    /// command they are printed, and the cluster stays up until Ctrl-C
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn count(least: usize, most: usize) -> RangedI64ValueParser<usize> {
    RangedI64ValueParser::new().range(least as i64..=most as i64)
}

impl Cluster {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let command = self.command.split_first().map(|(program, arguments)| {
            let mut command = Command::new(program);
            cargo::forget_this_package(command.args(arguments));
            command
        });
        serve(self.zookeepers, self.bookies, command).await
    }
}

/// Keeps a cluster up until `command` ends or, without one, until a signal comes.
pub(crate) async fn serve(
    servers: usize,
    bookies: usize,
    command: Option<Command>,
) -> Result<ExitCode> {
    // Signals are caught only after set-up, so that Ctrl-C can still interrupt its question about
    // installing packages.
    let class_path = setup::servers().await?;
    let mut signals = Signals::catch()?;
    eprintln!(
        "Starting ZooKeeper {} (servers: {servers}) and BookKeeper {} (bookies: {bookies})",
        java::zookeeper_version(),
        java::bookkeeper_version()
    );
    let start = async {
        let zookeeper = ZooKeeper::builder().servers(servers).try_start().await?;
        let bookkeeper = BookKeeper::builder().bookies(bookies).root("/ledgers");
        curator_test::Result::Ok((bookkeeper.try_start(&zookeeper).await?, zookeeper))
    };
    let (bookkeeper, zookeeper) = tokio::select! {
        cluster = start => cluster?,
        signal = signals.next() => return Ok(killed_by(signal.as_raw())),
    };
    let variables = [
        ("CURATOR_CONNECT", zookeeper.connect_string()),
        ("CURATOR_LEDGER_URI", bookkeeper.uri()),
        ("CURATOR_SERVER_CLASSPATH", class_path),
    ];

    let Some(mut command) = command else {
        for (name, value) in variables {
            writeln!(io::stdout(), "export {name}={}", setup::quote(&value))?;
        }
        eprintln!(
            "The cluster is up at {}. Ctrl-C stops it and erases its data.",
            zookeeper.connect_string()
        );
        return Ok(killed_by(signals.next().await.as_raw()));
    };
    command.envs(variables);
    supervise(command, signals).await
}

/// Runs `command` to its end, passing signals on, so that it can use the cluster to clean up.
async fn supervise(command: Command, mut signals: Signals) -> Result<ExitCode> {
    let program = command.get_program().to_owned();
    let mut child = match tokio::process::Command::from(command).spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("error: cannot run {program:?}: {error}");
            // As in a shell.
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into());
        }
    };
    loop {
        let signal = tokio::select! {
            status = child.wait() => return Ok(exit_code(status?)),
            signal = signals.next() => signal,
        };
        // A terminal sends Ctrl-C to the command as well as to us. Passing ours on would make it
        // two, and many programs skip their clean-up at the second.
        let has_it = signal == Signal::INT && io::stdin().is_terminal();
        if !has_it && let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, signal)?;
        }
    }
}

/// A child's exit status as a shell would report it.
pub(crate) fn exit_code(status: ExitStatus) -> ExitCode {
    match status.signal() {
        Some(signal) => killed_by(signal),
        None => ExitCode::from(status.code().unwrap_or(1) as u8),
    }
}

fn killed_by(signal: i32) -> ExitCode {
    ExitCode::from((128 + signal) as u8)
}

/// The signals that ask a process to end.
struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    fn catch() -> io::Result<Self> {
        let catch =
            |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        [Signal::INT, Signal::TERM, Signal::HUP]
            .into_iter()
            .map(catch)
            .collect::<io::Result<_>>()
            .map(Self)
    }

    async fn next(&mut self) -> Signal {
        std::future::poll_fn(|task| {
            let mut streams = self.0.iter_mut();
            let caught = streams
                .find_map(|(signal, stream)| stream.poll_recv(task).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
