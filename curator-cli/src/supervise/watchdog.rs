//! The command's parent. It kills the command's [`ProcessTree`] when the supervisor dies, or stops
//! renewing a deadline.
//!
//! It has to be the parent, because only an ancestor can adopt the command's orphans. It exits with
//! 0 once they have all ended. It talks to the supervisor over a socket, which is its stdin:
//!
//! | Direction | Message |
//! |---|---|
//! | In, first | One byte that carries the real stdin, then the command's words |
//! | In | A line for each deadline, in milliseconds on the system's clock |
//! | Out, first | A line with the command's process id |
//! | Out | A line for each [`CommandEvent`], followed by a SIGCHLD that wakes the supervisor |
//!
//! The command is not among the watchdog's arguments, so `pkill -f` for it spares the watchdog.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, getppid, kill_process, wait};
use rustix::time::{ClockId, clock_gettime};

use super::process_tree::{self, ProcessTree};
use super::{Job, launcher};
use crate::failure::{Exit, Failure, Result};

pub(super) const NAME: &str = "lock-watchdog";

const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
/// Timers stop while the machine sleeps, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Reads a clock that all processes share. Like the clock of a lease, it keeps running while the
/// machine sleeps.
fn now() -> Duration {
    #[cfg(target_os = "linux")]
    const CLOCK: ClockId = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: ClockId = ClockId::Monotonic;
    clock_gettime(CLOCK).try_into().expect("a monotonic clock is not negative")
}

/// What has become of the command's own process.
#[derive(Clone, Copy)]
pub(super) enum CommandEvent {
    Exited(u8),
    Killed(i32),
    Stopped(i32),
}

impl CommandEvent {
    fn line(status: WaitStatus) -> Option<String> {
        let exited = status.exit_status().map(|code| format!("exited {code}\n"));
        let killed = status.terminating_signal().map(|signal| format!("killed {signal}\n"));
        exited.or(killed).or(status.stopping_signal().map(|signal| format!("stopped {signal}\n")))
    }

    fn parse(line: &str) -> Option<Self> {
        match line.trim_end().split_once(' ')? {
            ("exited", code) => code.parse().ok().map(Self::Exited),
            ("killed", signal) => signal.parse().ok().map(Self::Killed),
            ("stopped", signal) => signal.parse().ok().map(Self::Stopped),
            _ => None,
        }
    }
}

/// The supervisor's handle to the watchdog. Dropping it makes the watchdog kill whatever is left of
/// the process tree.
pub(super) struct Watchdog {
    pub(super) pid: Pid,
    /// The command's process id, which is its group's too.
    pub(super) command: Pid,
    socket: BufReader<UnixStream>,
    line: String,
    deadline: Option<Duration>,
}

impl Watchdog {
    /// Starts a watchdog, which starts a [`launcher`]. The caller must reap the watchdog.
    pub(super) fn spawn(job: &Job<'_>) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut helper = super::helper(NAME)?;
        for (name, value) in &job.variables {
            match value {
                Some(value) => helper.env(name, value),
                None => helper.env_remove(name),
            };
        }
        let pid = Pid::from_child(&helper.stdin(OwnedFd::from(theirs)).spawn()?);
        // `helper` holds a copy of the watchdog's end of the socket. While that is open, we would
        // not see the socket close when the watchdog dies.
        drop(helper);
        send_job(&socket, job.command)?;

        let (mut socket, mut line) = (BufReader::new(socket), String::new());
        socket.read_line(&mut line)?;
        let command = process_tree::parse_pid(line.trim_end())
            .ok_or_else(|| Failure::new(Exit::CannotRun, "the command could not be started"))?;
        // A watchdog that does not read must not hold up the supervisor as well.
        socket.get_ref().set_nonblocking(true)?;
        Ok(Self { pid, command, socket, line: String::new(), deadline: None })
    }

    /// Sets the watchdog's deadline to `time()` from now. Returns whether the new deadline was sent
    /// before the previous one passed.
    ///
    /// The clock is read before `time` is called. So if this process is paused between the two, the
    /// deadline gets earlier and never later.
    pub(super) fn allow(&mut self, time: impl FnOnce() -> Duration) -> bool {
        let deadline = now() + time();
        let sent =
            self.socket.get_ref().write_all(format!("{}\n", deadline.as_millis()).as_bytes());
        // Any other error means that the watchdog has exited, and its status will say why.
        let is_stuck = sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.deadline.replace(deadline).is_none_or(|earlier| now() < earlier) && !is_stuck
    }

    /// The latest event that has been reported since the last call.
    pub(super) fn latest_event(&mut self) -> Option<CommandEvent> {
        let mut event = None;
        while let Ok(1..) = self.socket.read_line(&mut self.line) {
            event = CommandEvent::parse(&std::mem::take(&mut self.line));
        }
        event
    }
}

/// Sends our stdin, the number of words in the command, and the words. The number and each word end
/// in a zero byte.
fn send_job(mut socket: &UnixStream, command: &[OsString]) -> io::Result<()> {
    let stdin = io::stdin();
    let descriptors = [stdin.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    let mut words = format!("{}\0", command.len()).into_bytes();
    command.iter().for_each(|word| words.extend(word.as_encoded_bytes().iter().chain(&[0])));
    socket.write_all(&words)
}

fn receive_job(socket: &mut BufReader<UnixStream>) -> Option<(OwnedFd, Vec<OsString>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket.get_ref(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())
        .ok()?;
    let RecvAncillaryMessage::ScmRights(mut descriptors) = control.drain().next()? else {
        return None;
    };
    // The copy is closed on exec, so the command gets it only as its stdin.
    let stdin = descriptors.next()?.try_clone().ok()?;
    let mut words = socket.split(0).map(|word| word.ok().map(OsString::from_vec));
    let count: usize = words.next()??.to_str()?.parse().ok()?;
    Some((stdin, (0..count).map(|_| words.next()?).collect::<Option<_>>()?))
}

pub(super) fn run() -> Result {
    let mut reports = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = BufReader::new(reports.try_clone()?);
    let (stdin, words) = receive_job(&mut orders).ok_or(Failure::silent(Exit::Lost))?;
    process_tree::become_subreaper()?;
    let command = launcher::spawn(&words, stdin)?;
    // A service manager sends SIGTERM to every process of a service, and the watchdog must survive
    // that. Signals are blocked only now, so that the launcher does not inherit the mask.
    SigSet::all().thread_block().map_err(io::Error::from)?;
    thread::Builder::new().spawn(move || {
        await_deadline(orders);
        let tree = ProcessTree::new(command, getpid());
        // The main thread ends the process once the tree is gone. A process that survives many
        // rounds belongs to another user or is stuck in the kernel, so later rounds are slower.
        for round in 0.. {
            tree.kill();
            thread::sleep(if round < 1000 { SHORTEST_SLEEP } else { LONGEST_SLEEP });
        }
    })?;

    // A supervisor that is gone needs no reports, but the process tree must still be reaped.
    _ = reports.write_all(format!("{}\n", command.as_raw_nonzero()).as_bytes());
    let mut has_ended = false;
    loop {
        match wait(WaitOptions::UNTRACED) {
            Ok(Some((pid, status))) if pid == command && !has_ended => {
                has_ended = !status.stopped();
                _ = reports.write_all(CommandEvent::line(status).unwrap_or_default().as_bytes());
                _ = getppid().map(|supervisor| kill_process(supervisor, Signal::CHILD));
            }
            Ok(_) | Err(Errno::INTR) => {}
            // A subreaper with no children has no descendants.
            Err(Errno::CHILD) => break,
            Err(error) => return Err(error.into()),
        }
    }
    // On systems without subreapers, the rest of the group are not our children, so `wait` does not
    // cover them.
    let tree = ProcessTree::new(command, getpid());
    while !tree.group_is_gone() {
        thread::sleep(10 * SHORTEST_SLEEP);
    }
    Ok(())
}

/// Returns once the latest deadline has passed, or the supervisor is gone.
fn await_deadline(mut orders: BufReader<UnixStream>) {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let (mut deadline, mut line) = (Duration::MAX, String::new());
    loop {
        // The clock is read before the socket, so a renewal that was sent in time always counts.
        let left = deadline.saturating_sub(now());
        let timed =
            orders.get_ref().set_read_timeout(Some(left.clamp(SHORTEST_SLEEP, LONGEST_SLEEP)));
        match timed.and_then(|()| orders.read_line(&mut line)).map_err(|error| error.kind()) {
            Ok(1..) => {
                let millis = std::mem::take(&mut line).trim_end().parse();
                deadline = Duration::from_millis(millis.unwrap_or_default());
            }
            Err(Interrupted | TimedOut | WouldBlock) if !left.is_zero() => {}
            Ok(0) | Err(_) => return,
        }
    }
}
