//! The line editor and its history.

use std::path::PathBuf;

use curator_recipes::Curator;
use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::history::{FileHistory, History};
use rustyline::{CompletionType, Config};

use super::completion::Completion;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::{escape, parse};

const HISTORY_LINES: usize = 1000;

/// The line editor. The arrow keys recall every line of this run, but only the lines passed to
/// [`save`](Self::save) are written to the history file.
pub(super) struct Editor {
    /// `None` while another thread edits a line.
    inner: Option<rustyline::Editor<Completion, FileHistory>>,
    saved: Option<(FileHistory, PathBuf)>,
}

impl Editor {
    pub(super) fn new(context: &Context, zk: Curator, file: Option<PathBuf>) -> Result<Self> {
        let config = (Config::builder().max_history_size(HISTORY_LINES).map_err(failed)?)
            .auto_add_history(true)
            .history_ignore_space(true)
            .completion_type(CompletionType::List)
            // The prompt stays on the terminal when stdout is redirected.
            .behavior(Behavior::PreferTerm)
            .build();
        let mut saved = FileHistory::with_config(&config);
        let mut inner = rustyline::Editor::with_config(config).map_err(failed)?;
        inner.set_helper(Some(Completion::new(zk)));
        let file = file.or_else(|| Some(std::env::home_dir()?.join(".curatorctl_history")));
        // Saving changes the file's permissions, so a device such as /dev/null is not used at all.
        let file = file.filter(|file| !file.exists() || file.is_file());
        if let Some(file) = file.as_ref().filter(|file| file.exists())
            && let Err(error) = inner.load_history(file).and_then(|()| saved.load(file))
        {
            context.out.note(format_args!("cannot read the history {}: {error}", file.display()));
        }
        Ok(Self { inner: Some(inner), saved: file.map(|file| (saved, file)) })
    }

    /// What the user types next; `None` after Ctrl-D.
    pub(super) async fn read(&mut self, context: &Context) -> Result<Option<String>> {
        let Some(mut inner) = self.inner.take() else { return Ok(None) };
        let prompt = format!("{}> ", escape::line(parse::here().as_bytes()));
        // Completion blocks while it asks the server. Tokio does not allow that on a thread that is
        // running a future, so the editor gets another thread.
        let editing = || tokio::task::spawn_blocking(move || (inner.readline(&prompt), inner));
        let (typed, inner) = context.editing(editing).await.map_err(failed)?;
        self.inner = Some(inner);
        match typed {
            Ok(text) => Ok(Some(text)),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    /// Adds a line to the file, which only its owner can read.
    pub(super) fn save(&mut self, context: &Context, line: &str) {
        if let Some((history, file)) = &mut self.saved
            && let Err(error) = history.add(line).and_then(|_| history.append(file))
        {
            context.out.note(format_args!("cannot save the history {}: {error}", file.display()));
            self.saved = None;
        }
    }
}

fn failed(error: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::Failed, error).about("cannot read a command")
}
