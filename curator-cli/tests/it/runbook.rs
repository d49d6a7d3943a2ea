//! Runs the commands of `docs/runbooks.md` as they stand on the page.

use std::collections::VecDeque;
use std::path::Path;

use curator_test::ScratchDir;

use crate::support::{BINARY, Ctl, Finished};

const PAGE: &str = include_str!("../../../docs/runbooks.md");

/// The `sh` blocks of one section. They run in order in one folder, each in a shell of its own.
pub(crate) struct Runbook {
    blocks: VecDeque<&'static str>,
    ctl: Ctl,
    folder: ScratchDir,
}

impl Runbook {
    /// The section under the heading `## title`, to be run in the environment of `ctl`.
    pub(crate) fn open(title: &str, ctl: &Ctl) -> Self {
        let section = PAGE.split("\n## ").find(|section| section.lines().next() == Some(title));
        let parts = section.expect("the page has the section").split("```");
        let blocks = parts.skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh\n"));
        let programs = Path::new(BINARY).parent().expect("the binary is in a folder");
        Self {
            blocks: blocks.collect(),
            ctl: ctl.env("PATH", format!("{}:{}", programs.display(), ctl.variable("PATH"))),
            folder: ScratchDir::new().expect("there is room for a folder"),
        }
    }

    /// Sets a variable that the page asks the reader to set.
    pub(crate) fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.ctl = self.ctl.env(name, value.to_string());
        self
    }

    /// Where the commands keep their files.
    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Runs the next block. It stops at a command that fails, or at a variable that is not set.
    pub(crate) async fn step(&mut self) -> Finished {
        let finished = self.attempt().await;
        self.blocks.pop_front();
        finished
    }

    /// As [`step`](Self::step), but the block stays the next one.
    pub(crate) async fn attempt(&self) -> Finished {
        let block = self.blocks.front().expect("the section has another block");
        let ctl = self.ctl.env("RUNBOOK_FOLDER", self.folder());
        ctl.shell(&format!("set -eu; cd \"$RUNBOOK_FOLDER\"\n{block}")).finish().await
    }

    /// Checks that every block has been run.
    pub(crate) fn finish(self) {
        assert!(self.blocks.is_empty(), "not run: {:?}", self.blocks);
    }
}
