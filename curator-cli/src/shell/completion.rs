//! What Tab offers: commands, their options, and paths.

use std::time::Duration;

use curator_recipes::Curator;
use rustyline::completion::{Completer, Pair, Quote, escape, extract_word, unescape};
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::Validator;
use tokio::runtime::Handle;

use crate::{parse, zkcli};

/// The time limit of a request for completion. It is short, because typing is blocked meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Completion {
    zk: Curator,
    grammar: clap::Command,
}

impl Completion {
    pub(super) fn new(zk: Curator) -> Self {
        let mut grammar = super::grammar();
        grammar.build();
        Self { zk, grammar }
    }

    fn candidates(&self, earlier: &[String], word: &str) -> Vec<Pair> {
        let command = (earlier.iter())
            .fold(&self.grammar, |command, word| command.find_subcommand(word).unwrap_or(command));
        let mut names: Vec<_> = if word.starts_with('-') {
            let options = command.get_arguments().filter_map(clap::Arg::get_long);
            options.map(|option| format!("--{option}")).collect()
        } else if command.has_subcommands() {
            let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
            shown.map(|command| command.get_name().to_owned()).collect()
        } else {
            return self.paths(word).unwrap_or_default();
        };
        names.retain(|name| name.starts_with(word));
        names.sort_unstable();
        names
            .into_iter()
            .map(|name| Pair { replacement: format!("{name} "), display: name })
            .collect()
    }

    fn paths(&self, word: &str) -> Option<Vec<Pair>> {
        let (folder, start) = word.split_at(word.rfind('/').map_or(0, |slash| slash + 1));
        let parent = if folder.is_empty() { parse::here() } else { parse::path(folder).ok()? };
        Handle::current().block_on(async {
            let mut names = self.zk.children(&parent).timeout(PATIENCE).await.ok()?.names;
            // Names with control characters are not offered, because the editor would print them
            // unescaped.
            names.retain(|name| {
                name.starts_with(start) && crate::escape::line(name.as_bytes()) == *name
            });
            names.sort_unstable();
            let mut end = "";
            if let [only] = &names[..] {
                let stat = self.zk.exists(parent.child(only).ok()?).timeout(PATIENCE).await;
                end =
                    if matches!(stat, Ok(Some(stat)) if stat.num_children > 0) { "/" } else { " " };
            }
            let pair = |name: String| {
                // A word that starts with a dash would be taken for an option.
                let folder = if folder.is_empty() && name.starts_with('-') { "./" } else { folder };
                let path = escape(format!("{folder}{name}"), Some('\\'), is_special, Quote::None);
                Pair { replacement: path + end, display: name }
            };
            Some(names.into_iter().map(pair).collect())
        })
    }
}

fn is_special(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\'' | '"' | '\\' | '#')
}

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let (start, word) = extract_word(line, cursor, Some('\\'), char::is_whitespace);
        let earlier = shlex::split(&line[..start]).map(zkcli::translate);
        let word = unescape(word, Some('\\'));
        Ok((start, earlier.map(|earlier| self.candidates(&earlier, &word)).unwrap_or_default()))
    }
}

impl Hinter for Completion {
    type Hint = String;
}

impl Highlighter for Completion {}
impl Validator for Completion {}
impl rustyline::Helper for Completion {}
