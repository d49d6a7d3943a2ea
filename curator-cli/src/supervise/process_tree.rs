//! Finds and signals the command and all its descendants.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs;

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, getpid, kill_process, kill_process_group, test_kill_process_group,
};

/// The command's process group and, on Linux, every other process below an ancestor of the command.
///
/// That ancestor is a *subreaper*, which means that it adopts every orphan below it. So a process
/// cannot leave the tree by `setsid` or a double fork, and `/proc` shows the whole tree. On other
/// systems only the process group can be found.
pub(super) struct ProcessTree {
    group: Pid,
    /// Whether the group has been seen empty. Its id may then be reused, so it is never signalled
    /// again.
    group_is_gone: Cell<bool>,
    ancestor: Pid,
    /// Children of the ancestor that have nothing to do with the command.
    unrelated: Vec<Pid>,
}

impl ProcessTree {
    pub(super) fn new(group: Pid, ancestor: Pid) -> Self {
        Self { group, group_is_gone: Cell::new(false), ancestor, unrelated: Vec::new() }
    }

    /// Records that the ancestor has died, and that this process has adopted its children.
    pub(super) fn adopt(&mut self, unrelated: Vec<Pid>) {
        (self.ancestor, self.unrelated) = (getpid(), unrelated);
    }

    /// Signals the command's group alone, as a terminal would.
    pub(super) fn signal_group(&self, signal: Signal) {
        if !self.group_is_gone() {
            // Signalling fails for another user's processes. We can only wait for those to end.
            _ = kill_process_group(self.group, signal);
        }
    }

    /// Sends each process one SIGTERM, and continues those that are stopped so that they get it.
    pub(super) fn terminate(&self) {
        let others: Vec<_> = self.members().filter(|member| member.group != self.group).collect();
        for signal in [Signal::TERM, Signal::CONT] {
            self.signal_group(signal);
            others.iter().for_each(|member| _ = kill_process(member.pid, signal));
        }
    }

    /// Sends SIGKILL. A process that is forked meanwhile may be missed, so callers repeat this.
    pub(super) fn kill(&self) {
        self.signal_group(Signal::KILL);
        let session = Process::read(getpid()).map(|this| this.session);
        for member in self.members() {
            _ = kill_process(member.pid, Signal::KILL);
            // A signal to a group also reaches a child that is being forked, so signal the member's
            // group too. That is safe only in a session that a member has started, which holds only
            // members. A group in our own session may include the script that runs us.
            if session.is_some_and(|session| session != member.session) {
                _ = kill_process_group(member.group, Signal::KILL);
            }
        }
    }

    /// Whether every process in the tree has ended and been reaped.
    ///
    /// Only the ancestor may call this. Its children stay in `/proc` until it reaps them, and it
    /// does not reap during the search. So even a process that keeps forking and exiting is found.
    pub(super) fn is_gone(&self) -> bool {
        self.group_is_gone() && self.members().next().is_none()
    }

    pub(super) fn group_is_gone(&self) -> bool {
        if test_kill_process_group(self.group) == Err(Errno::SRCH) {
            self.group_is_gone.set(true);
        }
        self.group_is_gone.get()
    }

    /// The processes in the tree. Each is read just before it is yielded, which leaves the least
    /// time for its id to be reused.
    fn members(&self) -> impl Iterator<Item = Process> {
        let mut known: HashMap<_, _> = self.unrelated.iter().map(|&pid| (pid, false)).collect();
        known.insert(self.ancestor, true);
        processes().filter(move |process| {
            process.pid != self.ancestor
                && !self.unrelated.contains(&process.pid)
                && leads_to_ancestor(process.parent, &mut known)
        })
    }
}

/// Whether `next` is the ancestor or one of its descendants. It follows parents until it reaches a
/// process whose answer is in `known`, and then stores that answer for every process on the way.
fn leads_to_ancestor(mut next: Option<Pid>, known: &mut HashMap<Pid, bool>) -> bool {
    let mut chain = Vec::new();
    let answer = loop {
        let Some(pid) = next else { break false };
        if let Some(&answer) = known.get(&pid) {
            break answer;
        }
        // This ends the walk even if reused ids should form a loop.
        known.insert(pid, false);
        chain.push(pid);
        next = Process::read(pid).and_then(|process| process.parent);
    };
    known.extend(chain.into_iter().map(|pid| (pid, answer)));
    answer
}

/// Makes this process adopt the orphans below it, where the system allows that.
pub(super) fn become_subreaper() -> rustix::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    Ok(())
}

/// The children of this process. It can have some from the start, because a shell starts
/// `> >(tee log)` before it executes us.
pub(super) fn own_children() -> Vec<Pid> {
    processes().filter(|process| process.parent == Some(getpid())).map(|child| child.pid).collect()
}

struct Process {
    pid: Pid,
    parent: Option<Pid>,
    group: Pid,
    /// The process's session. `None` if the session's leader is outside our container.
    session: Option<Pid>,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
        // The fields follow the program's name, which is in brackets and may hold any bytes.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let mut ids = fields.split_whitespace().skip(1).map(parse_pid);
        Some(Self {
            pid,
            parent: ids.next()?,
            group: ids.next()?.unwrap_or(pid),
            session: ids.next()?,
        })
    }
}

pub(super) fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&id| id > 0)?)
}

/// All processes, newest first. A process that forks and exits at once lives only briefly, so the
/// newest must be read soonest.
fn processes() -> impl Iterator<Item = Process> {
    // The ids in a `/proc` that belongs to another PID namespace would name the wrong processes.
    let is_ours = cfg!(target_os = "linux")
        && fs::read_link("/proc/self")
            .is_ok_and(|this| this.to_str().and_then(parse_pid) == Some(getpid()));
    let entries = is_ours.then(|| fs::read_dir("/proc").ok()).flatten().into_iter().flatten();
    let mut pids: Vec<_> =
        entries.filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?)).collect();
    // Process ids wrap around, so the highest is not always the newest. The last field of this file
    // is the newest id.
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let newest = Pid::as_raw(load.split_whitespace().last().and_then(parse_pid));
    pids.sort_by_key(|pid| (newest - pid.as_raw_nonzero().get()).cast_unsigned());
    pids.into_iter().filter_map(Process::read)
}
