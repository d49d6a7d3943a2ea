//! Parses the command line, and reports mistakes in it.

use std::env;
use std::io::{self, Write};

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::failure::{Exit, Failure, Result};
use crate::options::Options;
use crate::{escape, zkcli};

/// A command line for ZooKeeper, its locks and BookKeeper ledgers
#[derive(Parser)]
#[command(name = "curatorctl", version, after_help = Exit::HELP)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) options: Options,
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
    // The message quotes the user's arguments, so it is escaped.
    _ = write!(io::stderr(), "{}", escape::text(error.to_string().as_bytes()));
    Failure::silent(Exit::Usage)
}

/// Makes options ignore environment variables that are empty or hold only white space.
fn without_blank_variables(command: clap::Command) -> clap::Command {
    let unset_if_blank = |argument: Arg| match argument.get_env().and_then(env::var_os) {
        Some(value) if value.as_encoded_bytes().trim_ascii().is_empty() => argument.env(None),
        _ => argument,
    };
    command.mut_args(unset_if_blank).mut_subcommands(without_blank_variables)
}
