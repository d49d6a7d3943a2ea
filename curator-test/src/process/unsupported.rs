//! Stands in for `unix.rs` on other systems. They have no watchdog, so starting a process fails and
//! only the embedded servers work.

use std::io::{self, PipeWriter};
use std::path::Path;
use std::process::{Child, Command};

use super::Control;
use crate::error::{Error, Result};

#[derive(Debug)]
pub(super) enum Watchdog {}

impl Watchdog {
    pub(super) fn spawn(_clean_up: &str, _argument: &Path) -> Result<Self> {
        Err(Error::Settings("real servers need Unix; use `ZooKeeper::embedded()`".into()))
    }

    pub(super) fn adopt(&self, _: &mut Command) {
        match *self {}
    }

    pub(super) fn lifeline(&self) -> io::Result<PipeWriter> {
        match *self {}
    }

    pub(super) fn signal(&self, _: &Child, _: Control) {
        match *self {}
    }

    pub(super) fn kill_group(&self) {
        match *self {}
    }
}
