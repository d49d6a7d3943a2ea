//! Runs a command, and stops it before the guard that protects it is lost.
//!
//! Three processes are involved:
//!
//! ```text
//! curatorctl, the supervisor     holds the guard, and lends the terminal
//! └─ watchdog                    adopts orphans, and knows when the lease ends
//!    └─ launcher, then command   leads a process group
//! ```
//!
//! # How it works
//! The command and all its descendants are the [`ProcessTree`]. The supervisor keeps telling the
//! [`watchdog`] how much longer the tree may live. It moves through these phases:
//!
//! | [`Phase`] | Meaning |
//! |---|---|
//! | `Launching` | The [`launcher`] is stopped until the watchdog has its first deadline |
//! | `Running` | The command runs, and signals are passed on to it |
//! | `WantsTerminal` | The command is stopped until it can have the terminal |
//! | `Ending` | The command has ended or the lease is nearly over. The tree gets SIGTERM, then SIGKILL |
//!
//! # Invariants
//! - The supervisor keeps the guard until the whole tree is gone.
//! - If the supervisor is killed or paused, the watchdog kills the tree before the lease ends.
//! - If the watchdog is killed, the supervisor adopts the tree and stops it.
//! - The command's exit status is reported only if the command ended while the lease was valid.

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

/// The command gets SIGTERM when the lease has `1 / TERM_AT` of the session timeout left, and
/// SIGKILL when it has `1 / KILL_AT` left. On a healthy connection the lease never gets that short.
/// After the lease ends, the server still waits a good while before it lets another holder in.
const TERM_AT: u32 = 8;
const KILL_AT: u32 = 32;

pub(crate) struct Job<'a> {
    pub(crate) command: &'a [OsString],
    /// Changes to the command's environment. `None` unsets a variable.
    pub(crate) variables: Vec<(&'static str, Option<String>)>,
    pub(crate) kill_after: Duration,
    pub(crate) session_timeout: Duration,
}

/// Runs the launcher or the watchdog, if this process was started under the name of either.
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

/// A command that starts this program under the name `name`, in a process group of its own. Because
/// of the other name, killing every `curatorctl` by name does not kill the watchdog.
fn helper(name: &str) -> io::Result<Command> {
    // The link in /proc still works after an upgrade has replaced the program's file.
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
    // By default these three signals would pause this process, and the watchdog would then kill the
    // command.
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
    /// Whether another process in our own group, such as a pager, is stopped until it gets the
    /// terminal back.
    peers_want_terminal: bool,
    /// Whether this process has received a SIGINT and passed it on.
    was_interrupted: bool,
}

/// Whether the watchdog is still running, and if not, how it ended.
enum WatchdogState {
    /// It is running. `unrelated` are the children that this process had before it started the
    /// watchdog.
    Watching { unrelated: Vec<Pid> },
    /// It has seen the whole process tree end.
    Done,
    /// It has died early, and this process has adopted the process tree.
    Died,
}

enum Phase {
    Launching,
    Running,
    /// The command tried to use the terminal from the background, and is stopped until it gets the
    /// terminal.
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
        // The command's status is read before the lease. So the status is used only if the command
        // ended while the lease was valid.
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
                self.end(lost("curatorctl did not renew its watchdog's deadline in time".into()))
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
        // The command had the terminal, so Ctrl-C reached only the command. The script that runs us
        // should be interrupted too.
        if matches!(result, Ok(Exit::INTERRUPTED)) && !self.was_interrupted {
            signals.note(Signal::INT);
            _ = kill_current_process_group(Signal::INT);
        }
    }

    /// Reaps all children, and returns the latest event of the command.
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
        // The socket is read after the reaping. So if the watchdog has exited, its last report is
        // included.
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

    /// Passes a signal on. SIGTERM goes to the whole process tree, because it asks the job to end.
    /// Other signals go only to the command's group, and the command decides what they mean.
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
            // Some editors handle Ctrl-Z by sending themselves SIGSTOP. They would then keep the
            // terminal while stopped, and no key would work.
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
