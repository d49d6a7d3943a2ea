//! Runs a command for no longer than a guard is held.
//!
//! ```text
//! curatorctl, the supervisor     holds the guard, and lends the terminal
//! └─ watchdog                    adopts orphans, and knows when the lease ends
//!    └─ launcher, then command   leads a process group
//! ```
//!
//! The supervisor signals the command's [`ProcessTree`] when the lease runs short or the command ends, and
//! keeps the guard until the whole process tree is gone. If the supervisor is killed or stands still, the
//! [`watchdog`] kills the process tree. If the watchdog is killed, the supervisor adopts the process tree and
//! stops it. The [`launcher`] holds the command back until the watchdog has its first deadline.

mod launcher;
mod process_tree;
mod terminal;
mod watchdog;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use curator_recipes::guard::Guard;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_current_process_group, kill_process, wait,
};
use tokio::signal::unix::{SignalKind, signal};

use self::process_tree::ProcessTree;
use self::terminal::Terminal;
use self::watchdog::{CommandEvent, Watchdog};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::signals::Claim;

/// The parts of the session timeout that are left of the lease at SIGTERM and at SIGKILL. On a sound
/// link at least a third is left, and the server waits well beyond the lease before it lets another
/// holder in.
const TERM_AT: u32 = 8;
const KILL_AT: u32 = 32;

pub(crate) struct Job<'a> {
    pub(crate) command: &'a [OsString],
    /// Changes to the command's environment. `None` unsets a variable.
    pub(crate) variables: Vec<(&'static str, Option<String>)>,
    pub(crate) kill_after: Duration,
    pub(crate) session_timeout: Duration,
}

/// Plays the launcher or the watchdog, if this process was started under one of their names.
pub(crate) fn run_as_helper() -> Option<Result> {
    let mut arguments = std::env::args_os();
    let name = arguments.next()?;
    let parent = process_tree::parse_pid(arguments.next()?.to_str()?)?;
    match name.to_str()? {
        launcher::NAME => Some(launcher::run(parent, arguments)),
        watchdog::NAME => Some(watchdog::run()),
        _ => None,
    }
}

/// This program under another name, in a process group of its own. Killing every `curatorctl` by
/// name therefore spares the watchdog.
fn helper(name: &str) -> io::Result<Command> {
    // The link in /proc outlives an upgrade of the file.
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0(name).arg(getpid().as_raw_nonzero().to_string()).process_group(0);
    Ok(command)
}

/// Runs the job, and returns its status once its whole process tree is gone. It passes `signals` on.
pub(crate) async fn supervise(
    context: &Context,
    guard: &Guard,
    job: Job<'_>,
    signals: &mut Claim,
) -> Result<Exit> {
    let mut children = signal(SignalKind::child())?;
    // These three would stop this process, and the watchdog would then kill the command.
    let catch = |number: Signal| signal(SignalKind::from_raw(number.as_raw()));
    let mut suspensions = catch(Signal::TSTP)?;
    let (mut reads, mut writes) = (catch(Signal::TTIN)?, catch(Signal::TTOU)?);
    process_tree::become_subreaper()?;

    let unrelated = process_tree::own_children();
    let watchdog = Watchdog::spawn(&job)?;
    let tick = (job.session_timeout / (4 * KILL_AT)).min(Duration::from_millis(100));
    let mut supervisor = Supervisor {
        context,
        job,
        tree: ProcessTree::new(watchdog.command, watchdog.pid),
        terminal: Terminal::open(watchdog.command),
        watchdog,
        watchdog_state: WatchdogState::Watching { unrelated },
        phase: Phase::Launching,
        peers_want_terminal: false,
        was_interrupted: false,
    };
    loop {
        if let Some(result) = supervisor.step(guard) {
            supervisor.finish(&result, signals);
            return result;
        }
        tokio::select! {
            signal = signals.next() => supervisor.pass_on(signal),
            _ = reads.recv() => supervisor.peers_want_terminal = true,
            _ = writes.recv() => supervisor.peers_want_terminal = true,
            _ = suspensions.recv() => supervisor.refuse_suspension(),
            _ = guard.lost(), if guard.is_held() => {}
            _ = children.recv() => {}
            () = tokio::time::sleep(tick) => {}
        }
    }
}

struct Supervisor<'a> {
    context: &'a Context,
    job: Job<'a>,
    tree: ProcessTree,
    watchdog: Watchdog,
    watchdog_state: WatchdogState,
    terminal: Option<Terminal>,
    phase: Phase,
    /// The rest of our own group, such as a pager, is stopped until it gets the terminal.
    peers_want_terminal: bool,
    /// Whether a SIGINT has come by way of this process.
    was_interrupted: bool,
}

/// How the watchdog is doing.
enum WatchdogState {
    /// `unrelated` are the children that this process had before the watchdog.
    Watching { unrelated: Vec<Pid> },
    /// It has seen the whole process tree end.
    Done,
    /// It has died early, and this process has adopted the process tree.
    Died,
}

enum Phase {
    Launching,
    Running,
    /// The command has touched the terminal, and is stopped until it gets it.
    WantsTerminal,
    /// The result is settled, and the process tree got SIGTERM at `since`.
    Ending {
        result: Result<Exit>,
        since: Instant,
    },
}

impl Supervisor<'_> {
    /// Reacts to whatever has happened, and gives the result once the process tree is gone.
    fn step(&mut self, guard: &Guard) -> Option<Result<Exit>> {
        // The lease is read last, so a status counts only if the command ended within it.
        let event = self.reap();
        let kill_margin = self.job.session_timeout / KILL_AT;
        let is_covered = self
            .watchdog
            .allow(|| guard.time_left().unwrap_or_default().saturating_sub(kill_margin));
        let left = guard.time_left();
        let lost =
            |why: String| Err(Failure::new(Exit::Lost, format!("stopped the command: {why}")));
        match &left {
            Err(reason) => self.end(lost(format!("the lock was lost, as {reason}"))),
            Ok(left) if *left <= self.job.session_timeout / TERM_AT => {
                self.end(lost("the lock was about to be lost, as the quorum did not confirm the session in time".into()));
            }
            Ok(_) if !is_covered => {
                self.end(lost("its watchdog was not told in time to let it run".into()))
            }
            Ok(_) => event.into_iter().for_each(|event| self.handle(event)),
        }
        if !matches!(self.watchdog_state, WatchdogState::Watching { .. }) {
            self.end(lost("its watchdog has ended".into()));
        }
        if self.peers_want_terminal && self.terminal.as_ref().is_some_and(Terminal::take_back) {
            self.peers_want_terminal = false;
            _ = kill_current_process_group(Signal::CONT);
        }
        match &self.phase {
            Phase::WantsTerminal if self.lend_terminal() => self.resume(),
            Phase::Ending { result, .. } if self.is_tree_gone() => return Some(result.clone()),
            Phase::Ending { since, .. } => {
                if since.elapsed() >= self.job.kill_after || left.unwrap_or_default() <= kill_margin
                {
                    self.tree.kill();
                }
            }
            Phase::Launching | Phase::Running | Phase::WantsTerminal => {}
        }
        None
    }

    fn finish(self, result: &Result<Exit>, signals: &mut Claim) {
        let Some(terminal) = self.terminal.filter(Terminal::is_lent) else { return };
        terminal.take_back();
        // Ctrl-C has reached only the command, but is meant for the script that runs us too.
        if matches!(result, Ok(Exit::INTERRUPTED)) && !self.was_interrupted {
            signals.note(Signal::INT);
            _ = kill_current_process_group(Signal::INT);
        }
    }

    /// Reaps all children, and gives the latest news of the command.
    fn reap(&mut self) -> Option<CommandEvent> {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            match &mut self.watchdog_state {
                WatchdogState::Watching { .. } if pid != self.watchdog.pid => {}
                WatchdogState::Watching { .. } if status.stopped() => {
                    _ = kill_process(pid, Signal::CONT)
                }
                WatchdogState::Watching { .. } if status.exit_status() == Some(0) => {
                    self.watchdog_state = WatchdogState::Done
                }
                WatchdogState::Watching { unrelated } => {
                    self.tree.adopt(std::mem::take(unrelated));
                    self.watchdog_state = WatchdogState::Died;
                }
                WatchdogState::Done | WatchdogState::Died => {}
            }
        }
        // This is read second, so that the last words of a watchdog that has exited are there.
        let event = self.watchdog.latest_event();
        if let Some(terminal) = &self.terminal
            && (matches!(event, Some(CommandEvent::Killed(_)))
                || matches!(self.watchdog_state, WatchdogState::Died))
        {
            terminal.restore_modes();
        }
        event
    }

    fn is_tree_gone(&self) -> bool {
        match self.watchdog_state {
            WatchdogState::Watching { .. } => false,
            WatchdogState::Done => true,
            WatchdogState::Died => self.tree.is_gone(),
        }
    }

    /// SIGTERM asks the whole job to end. The other signals mean what the command makes of them.
    fn pass_on(&mut self, signal: Signal) {
        self.was_interrupted |= signal == Signal::INT;
        if signal == Signal::TERM {
            return self.terminate();
        }
        self.tree.signal_group(signal);
        // A stopped process would not get the signal otherwise.
        self.tree.signal_group(Signal::CONT);
    }

    fn terminate(&self) {
        if !matches!(self.watchdog_state, WatchdogState::Done) {
            self.tree.terminate();
        }
    }

    fn handle(&mut self, event: CommandEvent) {
        let signal = match event {
            CommandEvent::Exited(code) => return self.end(Ok(Exit::Status(code))),
            CommandEvent::Killed(signal) => return self.end(Ok(Exit::Signal(signal))),
            CommandEvent::Stopped(signal) => Signal::from_named_raw(signal),
        };
        match (&self.phase, signal) {
            (Phase::Launching, _) => {
                if terminal::is_interactive() {
                    self.lend_terminal();
                }
                self.resume();
            }
            (Phase::Running, Some(Signal::TTIN | Signal::TTOU)) => {
                self.phase = Phase::WantsTerminal
            }
            (Phase::Running, Some(Signal::TSTP)) => self.refuse_suspension(),
            // Some editors answer Ctrl-Z with SIGSTOP, and no key would work after that.
            (Phase::Running, _) if self.terminal.as_ref().is_some_and(Terminal::is_lent) => {
                self.refuse_suspension();
            }
            _ => {}
        }
    }

    fn lend_terminal(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::lend)
    }

    fn resume(&mut self) {
        self.phase = Phase::Running;
        self.tree.signal_group(Signal::CONT);
    }

    fn refuse_suspension(&self) {
        if matches!(self.phase, Phase::Running) {
            self.tree.signal_group(Signal::CONT);
        }
        self.context.out.note("a command that holds a lock cannot be suspended");
    }

    fn end(&mut self, result: Result<Exit>) {
        if !matches!(self.phase, Phase::Ending { .. }) {
            self.phase = Phase::Ending { result, since: Instant::now() };
            self.terminate();
        }
    }
}
