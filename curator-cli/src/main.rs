//! curatorctl, a command line for ZooKeeper, its locks and BookKeeper ledgers.
//!
//! The main thread drives the ZooKeeper session and listens for signals. The command runs on
//! another thread, so the session stays alive even while the command is blocked on its output or on
//! a question to the user.

mod append;
mod arguments;
mod commands;
mod context;
mod data;
mod escape;
mod failure;
mod options;
mod output;
mod parse;
mod refusals;
mod security;
mod shell;
mod signals;
mod supervise;
mod zkcli;

use std::process::ExitCode;
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use tokio::runtime::{Builder, Handle};

use crate::arguments::Arguments;
use crate::commands::Command;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::options::Options;

fn main() -> ExitCode {
    match supervise::run_as_helper().unwrap_or_else(|| Arguments::read().and_then(start)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn start(Arguments { options, command }: Arguments) -> Result {
    // The command runs on one of these threads, so they get the usual stack of a main thread.
    let runtime = Builder::new_current_thread().thread_stack_size(8 << 20).enable_all().build()?;
    let result = runtime.block_on(run(options, command));
    // After a signal the command's thread may still be blocked.
    runtime.shutdown_background();
    if result.as_ref().is_err_and(|failure| failure.exit == Exit::INTERRUPTED) {
        signals::die_of_ctrl_c();
    }
    // With `stty tostop`, writing to the terminal from the background raises SIGTTOU. The
    // supervisor has a handler for that signal, so the write of an error message would be retried
    // for ever. Blocking the signal lets the write through.
    _ = SigSet::from(Signal::SIGTTOU).thread_block();
    result
}

async fn run(options: Options, command: Command) -> Result {
    let context = Arc::new(Context::new(options));
    let interrupted = context.signals.listen()?;
    let running = tokio::task::spawn_blocking({
        let context = context.clone();
        move || Handle::current().block_on(context.out.flushing(command.run(&context)))
    });
    let result = tokio::select! {
        signal = interrupted => Err(Failure::signalled(signal)),
        ended = running => ended.unwrap_or_else(|_panic| Err(Failure::silent(Exit::Failed))),
    };
    context.close().await;
    result
}
