//! Runs the code of a simulated process, on a tokio runtime of its own whose clock is paused.
//!
//! Giving each process its own runtime makes faults simple. To pause a process, we do not run it.
//! To kill it, we drop its runtime. To make its clock drift, we advance that clock a little more or
//! less than the true time.
//!
//! tokio does not tell when a runtime's next timer is due, so we cannot wake a process at exactly
//! that time. Instead it runs when a packet reaches it, and otherwise at least every [`MAX_LAG`].
//! It first catches up with the present, and each timer fires at its proper time by the process's
//! own clock. Packets that it sends while catching up may arrive late, which to the process looks
//! like a slower network.

use std::cell::{Cell, RefCell};
use std::panic;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use curator_client::host::simulated;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::task::LocalSet;
use tokio::time::{Instant, advance, sleep_until};

use super::clock::Clock;
use super::inbox::Sockets;
use super::net::NodeId;
use super::world::World;

/// The resolution of tokio's timers.
const GRAIN: Duration = Duration::from_millis(1);
const MAX_LAG: Duration = Duration::from_millis(32);
/// Used in place of `MAX_LAG` when a process has just sent or received, because a short timer often
/// follows.
const BUSY_LAG: Duration = Duration::from_millis(4);

/// Makes the main future of a process. It is called once for each *life*, which lasts from a start
/// to the next kill.
pub(super) type Program = Rc<dyn Fn() -> Pin<Box<dyn Future<Output = ()>>>>;

thread_local! {
    static CURRENT: RefCell<Option<Arc<ProcessContext>>> = const { RefCell::new(None) };
    /// A runtime swallows the panics of its tasks, so a hook puts them here.
    static PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// How the code of a process reaches the simulation. Each life of the process has a new context.
pub(super) struct ProcessContext {
    pub(super) world: Arc<Mutex<World>>,
    pub(super) node: NodeId,
    life: u32,
    pub(super) started: Instant,
    pub(super) me: Weak<Self>,
}

impl ProcessContext {
    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// `None` once this life is over.
    pub(super) fn sockets<'a>(&self, world: &'a mut World) -> Option<&'a mut Sockets> {
        let is_up = world.net.machines[self.node].is_up;
        let process = world.processes.get_mut(&self.node)?;
        (is_up && process.life == self.life).then_some(&mut process.sockets)
    }

    pub(super) fn true_time(&self, world: &World) -> Duration {
        let process = &world.processes[&self.node];
        match process.life == self.life {
            true => process.clock.true_time(self.started.elapsed()),
            false => world.net.now,
        }
    }

    pub(super) fn clock(&self) -> Clock {
        self.world.lock().processes[&self.node].clock
    }

    /// Runs `work` with this process as the current one, so that `curator_client::host` uses its
    /// simulated sockets and clock.
    fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.set(None);
                simulated::replace(None);
            }
        }
        CURRENT.set(Some(self.clone()));
        simulated::replace(Some(self.clone()));
        let _leave = Leave;
        work()
    }
}

/// The runtime and the tasks of one life of a process.
pub(super) struct Running {
    inside: Arc<ProcessContext>,
    /// `None` only while it is dropped.
    runtime: Option<(LocalSet, Runtime)>,
}

impl Running {
    pub(super) fn start(
        world: &Arc<Mutex<World>>,
        node: NodeId,
        life: u32,
        program: Program,
    ) -> Self {
        watch_for_panics();
        // With no I/O driver, code that opens a real socket panics.
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        let (runtime, tasks) =
            (runtime.expect("a runtime without I/O can be built"), LocalSet::new());
        let started = runtime.block_on(async { Instant::now() });
        let inside = Arc::new_cyclic(|me| ProcessContext {
            world: world.clone(),
            node,
            life,
            started,
            me: me.clone(),
        });
        tasks.spawn_local(async move { program().await });
        Self { inside, runtime: Some((tasks, runtime)) }
    }

    pub(super) fn life(&self) -> u32 {
        self.inside.life
    }

    /// Brings the process up to the present, and lets it deal with what has arrived.
    ///
    /// # Errors
    /// The message of a panic in any of its tasks.
    pub(super) fn step(&mut self) -> Result<(), String> {
        let Self { inside, runtime: Some((tasks, runtime)) } = self else { return Ok(()) };
        let (clock, now, has_news) = {
            let world = inside.world.lock();
            let process = &world.processes[&inside.node];
            (process.clock, world.net.now, process.sockets.has_landed())
        };
        let present = inside.started + clock.shown(now);
        let hand_over = || inside.sockets(&mut inside.world.lock()).map(Sockets::hand_over);
        let run = async {
            if clock.must_jump {
                if fastrand::bool() {
                    hand_over();
                }
                advance(present.saturating_duration_since(Instant::now())).await;
            } else if has_news && present > Instant::now() {
                sleep_until(present).await;
            }
            hand_over();
            // A paused tokio clock advances only when every task waits. So this sleep returns after
            // all ready tasks have run.
            sleep_until(present.max(Instant::now()) + GRAIN).await;
            inside.started.elapsed()
        };
        let shown = inside.enter(|| tasks.block_on(runtime, run));

        let world = &mut *inside.world.lock();
        if let Some(process) =
            world.processes.get_mut(&inside.node).filter(|it| it.life == inside.life)
        {
            (process.clock.reached, process.clock.must_jump) = (clock.true_time(shown), false);
            let lag = if std::mem::take(&mut process.sockets.is_busy) { BUSY_LAG } else { MAX_LAG };
            world.net.wake(inside.node, process.clock.reached + lag);
        }
        PANIC.take().map_or(Ok(()), Err)
    }
}

/// Unlike in a real crash, destructors run. But the process has lost its sockets by then, so they
/// cannot send anything.
impl Drop for Running {
    fn drop(&mut self) {
        let Some((tasks, runtime)) = self.runtime.take() else { return };
        self.inside.enter(|| {
            let context = runtime.enter();
            drop(tasks);
            drop(context);
            drop(runtime);
        });
    }
}

fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if CURRENT.try_with(|current| current.borrow().is_some()) == Ok(true) {
                PANIC.set(PANIC.take().or_else(|| Some(panic.to_string())));
            }
            earlier(panic);
        }));
    });
}
