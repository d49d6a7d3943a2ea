//! Watchdogs and signals: all that this crate needs of Unix.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use super::Control;
use crate::error::{Context, Result};

#[derive(Debug)]
pub(super) struct Watchdog {
    shell: Child,
    lifeline: PipeWriter,
}

impl Watchdog {
    /// Starts a shell that runs `clean_up` when its pipe closes. It has a process group of its own,
    /// so Ctrl-C does not reach it. It ignores SIGHUP, which the kernel sends to the whole group if
    /// the owner dies while a member is paused.
    pub(super) fn spawn(clean_up: &str, argument: &Path) -> Result<Self> {
        let (end, lifeline) = io::pipe().context("open a pipe")?;
        let shell = Command::new("/bin/sh")
            .args(["-c", &format!("trap '' HUP INT TERM; read _; {clean_up}"), "watchdog"])
            .arg(argument)
            .stdin(end)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("start a watchdog")?;
        Ok(Self { shell, lifeline })
    }

    /// Makes `command` run in the watchdog's process group.
    pub(super) fn adopt(&self, command: &mut Command) {
        command.process_group(Pid::from_child(&self.shell).as_raw_nonzero().get());
    }

    pub(super) fn lifeline(&self) -> io::Result<PipeWriter> {
        self.lifeline.try_clone()
    }

    /// Signals a child that is not reaped yet. A pause is in force when this returns.
    pub(super) fn signal(&self, child: &Child, control: Control) {
        let child = Pid::from_child(child);
        let signal = match control {
            Control::Terminate => Signal::TERM,
            Control::Pause => Signal::STOP,
            Control::Resume => Signal::CONT,
        };
        if kill_process(child, signal).is_ok() && signal == Signal::STOP {
            let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| waitid(WaitId::Pid(child), changes))
                .expect("only its `Process` reaps a child");
        }
    }

    pub(super) fn kill_group(&self) {
        // The group has the shell's process id. Nobody has waited for the shell yet, so the system
        // cannot have reused that id.
        _ = kill_process_group(Pid::from_child(&self.shell), Signal::KILL);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.kill_group();
        _ = self.shell.wait();
    }
}
