//! Runs a command for no longer than a guard is held.
//!
//! The command leads a process group. This process signals that group when the lease runs short,
//! and keeps the guard until the group is empty. In case this process is killed or stands still, a
//! [`watchdog`] knows when the lease ends too. The [`launcher`] holds the command back until then.

mod launcher;
mod terminal;
mod watchdog;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use curator_recipes::guard::{FencingToken, Guard};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, kill_current_process_group, kill_process_group,
    test_kill_process_group, wait,
};
use tokio::signal::unix::{SignalKind, signal};

use self::terminal::Terminal;
use self::watchdog::Watchdog;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

/// The parts of the session timeout that are left of the lease at SIGTERM and at SIGKILL. On a sound
/// link at least a third is left, and the server waits well beyond the lease before it lets another
/// holder in.
const TERM_AT: u32 = 8;
const KILL_AT: u32 = 32;

pub(crate) struct Job<'a> {
    pub(crate) command: &'a [OsString],
    pub(crate) token: Option<FencingToken>,
    pub(crate) kill_after: Duration,
    pub(crate) session_timeout: Duration,
}

/// Plays the launcher or the watchdog, if this process was started under one of their names.
pub(crate) fn run_as_helper() -> Option<Result> {
    let mut arguments = std::env::args_os();
    let name = arguments.next()?;
    let pid = arguments.next()?.to_str()?.parse().ok().filter(|&pid| pid > 0);
    let pid = Pid::from_raw(pid?)?;
    match name.to_str()? {
        launcher::NAME => Some(launcher::run(pid, arguments)),
        watchdog::NAME if !pid.is_init() => Some(watchdog::run(pid)),
        _ => None,
    }
}

/// This program under another name, in a process group of its own. Killing every `curatorctl` by
/// name therefore spares the watchdog.
fn helper(name: &str, pid: Pid) -> io::Result<Command> {
    // The link in /proc outlives an upgrade of the file.
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0(name).arg(pid.as_raw_nonzero().to_string()).process_group(0);
    Ok(command)
}

/// Runs the job, and returns its status once its whole group is gone.
pub(crate) async fn supervise(context: &Context, guard: &Guard, job: Job<'_>) -> Result<Exit> {
    let mut signals = context.signals.claim_all()?;
    let mut children = signal(SignalKind::child())?;
    // These three would stop this process, and the watchdog would then kill the command.
    let catch = |number: Signal| signal(SignalKind::from_raw(number.as_raw()));
    let mut suspensions = catch(Signal::TSTP)?;
    let (mut reads, mut writes) = (catch(Signal::TTIN)?, catch(Signal::TTOU)?);
    // Orphans become our children. A container may have no init to reap them, and a zombie keeps
    // its group alive.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;

    let group = Group(launcher::spawn(job.command, job.token)?);
    let tick = (job.session_timeout / (4 * KILL_AT)).min(Duration::from_millis(100));
    let mut supervisor = Supervisor {
        context,
        job,
        watchdog: Watchdog::spawn(group.0)?,
        terminal: Terminal::open(group.0),
        group,
        phase: Phase::Launching,
        peers_want_terminal: false,
        was_interrupted: false,
    };
    loop {
        if let Some(result) = supervisor.step(guard) {
            supervisor.finish(&result);
            return result;
        }
        tokio::select! {
            Some(signal) = signals.recv() => {
                supervisor.was_interrupted |= signal == Signal::INT;
                supervisor.group.deliver(signal);
            }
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
    group: Group,
    watchdog: Watchdog,
    terminal: Option<Terminal>,
    phase: Phase,
    /// The rest of our own group, such as a pager, is stopped until it gets the terminal.
    peers_want_terminal: bool,
    /// Whether a SIGINT has come by way of this process.
    was_interrupted: bool,
}

enum Phase {
    Launching,
    Running,
    /// The command has touched the terminal, and is stopped until it gets it.
    WantsTerminal,
    /// The result is settled, and the group got SIGTERM at `since`.
    Ending {
        result: Result<Exit>,
        since: Instant,
    },
}

impl Supervisor<'_> {
    /// Reacts to whatever has happened, and gives the result once the group is gone.
    fn step(&mut self, guard: &Guard) -> Option<Result<Exit>> {
        // The lease is read last, so a status counts only if the command ended within it.
        let news = self.reap();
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
            Ok(_) if !is_covered => self.end(lost("its watchdog has ended".into())),
            Ok(_) => news.into_iter().for_each(|status| self.hear(status)),
        }
        if self.peers_want_terminal && self.terminal.as_ref().is_some_and(Terminal::take_back) {
            self.peers_want_terminal = false;
            _ = kill_current_process_group(Signal::CONT);
        }
        match &self.phase {
            Phase::WantsTerminal if self.lend_terminal() => self.resume(),
            Phase::Ending { result, .. } if self.group.is_gone() => return Some(result.clone()),
            Phase::Ending { since, .. } => {
                if since.elapsed() >= self.job.kill_after || left.unwrap_or_default() <= kill_margin
                {
                    self.group.signal(Signal::KILL);
                }
            }
            Phase::Launching | Phase::Running | Phase::WantsTerminal => {}
        }
        None
    }

    fn finish(self, result: &Result<Exit>) {
        self.watchdog.dismiss();
        let Some(terminal) = self.terminal.filter(Terminal::is_lent) else { return };
        terminal.take_back();
        // Ctrl-C has reached only the command, but is meant for the script that runs us too.
        if matches!(result, Ok(Exit::INTERRUPTED)) && !self.was_interrupted {
            _ = kill_current_process_group(Signal::INT);
        }
    }

    /// Reaps all children, and gives the latest news of the command.
    fn reap(&self) -> Option<WaitStatus> {
        let mut news = None;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid == self.group.0 {
                news = Some(status);
            }
        }
        if let Some(terminal) = &self.terminal
            && news.is_some_and(WaitStatus::signaled)
        {
            terminal.restore_modes();
        }
        news
    }

    fn hear(&mut self, status: WaitStatus) {
        if let Some(code) = status.exit_status() {
            return self.end(Ok(Exit::Status(code as u8)));
        }
        if let Some(signal) = status.terminating_signal() {
            return self.end(Ok(Exit::Signal(signal)));
        }
        match (&self.phase, status.stopping_signal().and_then(Signal::from_named_raw)) {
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
        self.group.signal(Signal::CONT);
    }

    fn refuse_suspension(&self) {
        if matches!(self.phase, Phase::Running) {
            self.group.signal(Signal::CONT);
        }
        self.context.out.note("a command that holds a lock cannot be suspended");
    }

    fn end(&mut self, result: Result<Exit>) {
        if !matches!(self.phase, Phase::Ending { .. }) {
            self.phase = Phase::Ending { result, since: Instant::now() };
            self.group.deliver(Signal::TERM);
        }
    }
}

/// The command's process group.
struct Group(Pid);

impl Group {
    /// A failure means that the group is gone, or is another user's and can only be waited for.
    fn signal(&self, signal: Signal) {
        _ = kill_process_group(self.0, signal);
    }

    /// Makes sure that stopped processes get the signal too.
    fn deliver(&self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::CONT);
    }

    fn is_gone(&self) -> bool {
        test_kill_process_group(self.0) == Err(Errno::SRCH)
    }
}
