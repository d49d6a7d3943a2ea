//! `shell`: many commands in one session, from a terminal or a script.
//!
//! Each line is split as `sh` would, with no expansion, and parsed as the command line is. It runs in
//! a [`Context`] of its own, which shares the shell's clients.

mod completion;
mod editor;

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::PathBuf;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use curator_recipes::{Error, ErrorKind, Outcome, ZPath, unless};
use rustix::process::Signal;
use serde_json::json;

use self::editor::Editor;
use crate::arguments::explain;
use crate::commands::Command;
use crate::context::{Context, Origin};
use crate::failure::{Exit, Failure, Result, fail_on_closed_pipe};
use crate::options::Options;
use crate::{parse, zkcli};

/// The longest line of a script. It has room for a node's data with every byte quoted.
const MAX_LINE_BYTES: usize = 4 << 20;

/// Commands that cannot run in the shell, because they need the whole process or its stdin.
const NOT_IN_SHELL: &[&str] = &[
    "lock",
    "elect",
    "cron",
    "shell",
    "dev-server",
    "completions",
    "log append",
    "dlog append",
    "log import",
    "ledger write",
];

#[derive(Args)]
pub(crate) struct Shell {
    /// Keep the history in this file; /dev/null keeps none [default: ~/.curatorctl_history]
    #[arg(long, env = "CURATOR_HISTORY", value_name = "FILE")]
    history: Option<PathBuf>,
}

/// Paths may be relative to the current one. Tab completes commands, options and paths
#[derive(Parser)]
#[command(name = "", no_binary_name = true, override_usage = "COMMAND [ARGUMENTS]")]
struct Line {
    #[command(subcommand)]
    action: Action,

    /// Print one JSON object on each line
    #[arg(long, global = true)]
    json: bool,

    /// Do not ask for confirmation before a destructive action
    #[arg(long, short, global = true)]
    yes: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Change the current path
    Cd {
        #[arg(value_parser = parse::path, default_value = "/")]
        path: ZPath,
    },
    /// Print the current path
    Pwd,
    /// End the session
    #[command(alias = "quit")]
    Exit,
    #[command(flatten)]
    Other(Box<Command>),
}

/// The commands of the shell, as help and completion show them.
fn grammar() -> clap::Command {
    Line::command().mut_subcommands(|command| {
        let is_hidden = NOT_IN_SHELL.contains(&command.get_name());
        command.hide(is_hidden)
    })
}

impl Shell {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let zk = context.zookeeper().await?;
        parse::enter(ZPath::root());
        if io::stdin().is_terminal() {
            run_interactively(context, Editor::new(context, zk, self.history)?).await
        } else {
            run_script(context).await
        }
    }
}

/// Runs commands from the terminal. A command that fails or is interrupted does not end the shell.
async fn run_interactively(context: &Context, mut editor: Editor) -> Result {
    // A paste can hold several lines.
    while let Some(typed) = editor.read(context).await? {
        context.note_new_input();
        for text in typed.lines() {
            let result = match Parsed::from_text(text) {
                Ok(None) => continue,
                Ok(Some(Parsed { line: Line { action: Action::Exit, .. }, .. })) => return Ok(()),
                Ok(Some(parsed)) => {
                    if !parsed.may_hold_secret() {
                        editor.save(context, text);
                    }
                    let interrupted = context.signals.claim_next()?;
                    tokio::select! {
                        result = parsed.run(context, Origin::Prompt) => result,
                        Ok(signal) = interrupted => match signal {
                            Signal::INT => Err(Failure::new(Exit::INTERRUPTED, "interrupted")),
                            other => return Err(Failure::signalled(other)),
                        },
                    }
                }
                Err(failure) => Err(failure),
            };
            if let Err(failure) = result {
                failure.report();
                break;
            }
        }
    }
    Ok(())
}

/// Runs commands from stdin. It stops at the first command that fails, with that command's exit
/// code.
async fn run_script(context: &Context) -> Result {
    let mut script = BufReader::new(io::stdin());
    for number in 1_u64.. {
        if !script.buffer().contains(&b'\n') {
            context.note_new_input();
        }
        let result = match next_line(&mut script)
            .and_then(|text| text.as_deref().map(Parsed::from_text).transpose())
        {
            Ok(None) => break,
            Ok(Some(Some(Parsed { line: Line { action: Action::Exit, .. }, .. }))) => break,
            Ok(Some(Some(parsed))) => {
                parsed.run(context, Origin::Script).await.map_err(fail_on_closed_pipe)
            }
            Ok(Some(None)) => Ok(()),
            Err(failure) => Err(failure),
        };
        if let Err(failure) = result {
            let exit = failure.exit;
            failure.report();
            return Err(Failure::new(exit, format_args!("the script stopped at line {number}")));
        }
    }
    Ok(())
}

fn next_line(script: &mut impl BufRead) -> Result<Option<String>> {
    let mut line = Vec::new();
    if script.take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    if line.len() > MAX_LINE_BYTES {
        return Err(Failure::usage("the line is over the limit of 4 MiB"));
    }
    let text = str::from_utf8(&line).map_err(|_| Failure::usage("the line is not UTF-8"))?;
    Ok(Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()))
}

struct Parsed {
    line: Line,
    words: Vec<String>,
}

impl Parsed {
    /// `None` if there is nothing to run: the line is blank or a comment, or has asked for help.
    fn from_text(text: &str) -> Result<Option<Self>> {
        let words = shlex::split(text).ok_or_else(|| Failure::usage("a quote is not closed"))?;
        if words.is_empty() {
            return Ok(None);
        }
        let words = zkcli::translate(words);
        let matches = match grammar().try_get_matches_from(&words).map_err(explain) {
            Err(failure) if failure.exit == Exit::Success => return Ok(None),
            matches => matches?,
        };
        let levels = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
        let name = levels.map(|(name, _)| name).collect::<Vec<_>>().join(" ");
        if NOT_IN_SHELL.contains(&name.as_str()) {
            return Err(Failure::usage(format!("run `curatorctl {name}` outside the shell")));
        }
        Ok(Some(Self { line: Line::from_arg_matches(&matches).map_err(explain)?, words }))
    }

    /// Whether the line may hold a secret: a node's data, a password's hash, or an address with
    /// credentials. Such lines are not saved in the history file.
    fn may_hold_secret(&self) -> bool {
        matches!(&self.line.action, Action::Other(command) if command.has_data())
            || self
                .words
                .iter()
                .any(|word| word.to_lowercase().contains("digest:") || word.contains('@'))
    }

    async fn run(self, shell: &Context, origin: Origin) -> Result {
        let (Line { action, json, yes }, options) = (self.line, shell.options.clone());
        let options = Options { json: json || options.json, yes: yes || options.yes, ..options };
        let context = shell.for_line(origin, options, &self.words);
        let run = async {
            match action {
                Action::Cd { path } => change_path(&context, path).await,
                Action::Pwd => context.out.print(parse::here(), json!({ "path": *parse::here() })),
                Action::Exit => Ok(()),
                Action::Other(command) => Box::pin(command.run(&context)).await,
            }
        };
        context.out.flushing(run).await
    }
}

async fn change_path(context: &Context, path: ZPath) -> Result {
    // A refusal shows that the node exists. Entering it is allowed, because its children may be
    // readable.
    let stat = unless(ErrorKind::NoAuth, context.zookeeper().await?.exists(&path).await)?;
    if stat == Some(None) {
        return Err(Error::new(ErrorKind::NoNode, Outcome::Refused).with_path(path).into());
    }
    parse::enter(path);
    Ok(())
}
