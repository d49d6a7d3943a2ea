//! The command line, and the options that all commands take.

use std::env;
use std::io::{self, Write};
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::failure::{Exit, Failure, Result};
use crate::security::Security;
use crate::{escape, parse, zkcli};

/// A command line for ZooKeeper, its locks and BookKeeper ledgers
#[derive(Parser)]
#[command(name = "curatorctl", version, after_help = Exit::HELP)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) options: Options,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Options {
    /// ZooKeeper servers, such as zk1:2181,zk2:2181[/chroot]
    #[arg(long, global = true, env = "CURATOR_CONNECT", hide_env_values = true)]
    #[arg(value_name = "HOSTS")]
    pub(crate) connect: Option<String>,

    /// The BookKeeper cluster, such as zk://zk1:2181;zk2:2181/ledgers or metadata-store:zk:zk1:2181
    #[arg(long, global = true, env = "CURATOR_LEDGER_URI", hide_env_values = true)]
    #[arg(value_name = "URI")]
    pub(crate) ledger_uri: Option<String>,

    /// Put every path below this one
    #[arg(long, global = true, value_name = "NS")]
    pub(crate) namespace: Option<String>,

    /// The session timeout to ask the servers for
    #[arg(long, global = true, env = "CURATOR_SESSION_TIMEOUT", value_name = "D")]
    #[arg(default_value = "10s", value_parser = parse::duration)]
    pub(crate) session_timeout: Duration,

    /// How long to try to reach a server
    #[arg(long, global = true, env = "CURATOR_CONNECTION_TIMEOUT", value_name = "D")]
    #[arg(default_value = "10s", value_parser = parse::duration)]
    pub(crate) connection_timeout: Duration,

    /// The bookies' nettyMaxFrameSizeBytes [default: 5M]
    #[arg(long, global = true, env = "CURATOR_MAX_FRAME_SIZE", value_name = "SIZE")]
    #[arg(value_parser = parse::size)]
    pub(crate) max_frame_size: Option<usize>,

    /// The ZooKeeper servers' jute.maxbuffer
    #[arg(long, global = true, env = "CURATOR_MAX_REQUEST_BYTES", value_name = "SIZE")]
    #[arg(default_value = "0xfffff", value_parser = parse::size)]
    pub(crate) max_request_bytes: usize,

    /// The largest reply to take from ZooKeeper [default: 64M]
    #[arg(long, global = true, env = "CURATOR_MAX_REPLY_BYTES", value_name = "SIZE")]
    #[arg(value_parser = parse::size)]
    pub(crate) max_reply_bytes: Option<usize>,

    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,

    /// Do not ask before destroying many things
    #[arg(long, short, global = true)]
    pub(crate) yes: bool,

    #[command(flatten)]
    pub(crate) security: Security,
}

impl Arguments {
    /// Parses the process's arguments. Help and mistakes are printed here.
    pub(crate) fn read() -> Result<Self> {
        let matches = without_blank_variables(Self::command()).try_get_matches();
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(explain)
    }
}

/// Prints help or a mistake in the arguments.
pub(crate) fn explain(error: clap::Error) -> Failure {
    if !error.use_stderr() {
        _ = error.print();
        return Failure::silent(Exit::Success);
    }
    if error.kind() == ErrorKind::InvalidSubcommand
        && let Some(name) = error.get(ContextKind::InvalidSubcommand)
        && let Some(advice) = zkcli::advice(&name.to_string())
    {
        return Failure::usage(advice);
    }
    // The message quotes the arguments.
    _ = write!(io::stderr(), "{}", escape::text(error.to_string().as_bytes()));
    Failure::silent(Exit::Usage)
}

/// A blank variable counts as not set.
fn without_blank_variables(command: clap::Command) -> clap::Command {
    let unset_if_blank = |argument: Arg| match argument.get_env().and_then(env::var_os) {
        Some(value) if value.as_encoded_bytes().trim_ascii().is_empty() => argument.env(None),
        _ => argument,
    };
    command.mut_args(unset_if_blank).mut_subcommands(without_blank_variables)
}
