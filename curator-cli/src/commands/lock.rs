//! `lock`, `elect` and `who`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use curator_recipes::guard::{FencingToken, Guard};
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{Mutex, NodeKind, RwLock, Semaphore, participants};
use curator_recipes::{ConnectionState, Curator, Deadline, ZPath};
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::bytes_json;
use crate::supervise::{Job, supervise};
use crate::{escape, parse};

#[derive(Args)]
pub(crate) struct Lock {
    /// Share the lock with other --shared holders
    #[arg(long, group = "kind")]
    shared: bool,

    /// Let N commands run at once. All must give the same N
    #[arg(long, group = "kind", value_name = "N")]
    permits: Option<NonZeroUsize>,

    /// Take the write lock of a read-write lock. Use this if Java programs use the path as a
    /// read-write lock
    #[arg(long, group = "kind")]
    write: bool,

    #[command(flatten)]
    turn: WaitingCommand,
}

impl Lock {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let (zk, turn) = (self.turn.holder.connect(context).await?, &self.turn);
        let (token, guard) = if let Some(permits) = self.permits {
            let lock = Semaphore::new(&zk, &turn.holder.path, permits.get())?;
            (None, turn.wait(context, &zk, lock.try_acquire(1), lock.acquire(1)).await?)
        } else if self.shared {
            let lock = RwLock::new(&zk, &turn.holder.path)?;
            (None, turn.wait(context, &zk, lock.try_read(), lock.read()).await?)
        } else if self.write {
            let lock = RwLock::new(&zk, &turn.holder.path)?;
            let guard = turn.wait(context, &zk, lock.try_write(), lock.write()).await?;
            (Some(guard.fencing_token()), guard.into())
        } else {
            let lock = Mutex::new(&zk, &turn.holder.path)?;
            let guard = turn.wait(context, &zk, lock.try_lock(), lock.lock()).await?;
            (Some(guard.fencing_token()), guard.into())
        };
        turn.run(context, &zk, token, guard).await
    }
}

#[derive(Args)]
pub(crate) struct Elect {
    #[command(flatten)]
    turn: WaitingCommand,
}

impl Elect {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let (zk, turn) = (self.turn.holder.connect(context).await?, &self.turn);
        let latch = LeaderLatch::new(&zk, &turn.holder.path)?;
        let leadership = turn.wait(context, &zk, latch.try_lead(), latch.lead()).await?;
        turn.run(context, &zk, Some(leadership.fencing_token()), leadership.into()).await
    }
}

/// The arguments of `lock`, `elect` and `cron`, which all run a program under a lock.
#[derive(Args)]
pub(super) struct LockedCommand {
    /// The name that `who` shows for this process; by default `PID@HOST`
    #[arg(long, value_name = "TEXT")]
    id: Option<String>,

    /// When processes must be stopped, wait at most this long between SIGTERM and SIGKILL
    #[arg(long, value_name = "D", value_parser = parse::duration, default_value = "2s")]
    kill_after: Duration,

    #[arg(value_parser = parse::path)]
    pub(super) path: ZPath,

    /// The program and its arguments. They are not passed through a shell
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl LockedCommand {
    /// Connects with `--id` as the client's default data, which a lock writes into its node.
    pub(super) async fn connect(&self, context: &Context) -> Result<Curator> {
        context
            .zookeeper_with(|builder| builder.default_data(self.id.as_deref().unwrap_or_default()))
            .await
    }

    pub(super) fn job(
        &self,
        context: &Context,
        zk: &Curator,
        token: Option<FencingToken>,
    ) -> Job<'_> {
        Job {
            command: &self.command,
            // Without a token the variable is unset. Otherwise the command could inherit the token
            // of an outer `curatorctl lock`, and mistake it for this lock's.
            variables: vec![("CURATOR_FENCING_TOKEN", token.map(|token| token.to_string()))],
            kill_after: self.kill_after,
            session_timeout: zk.session().timeout().unwrap_or(context.options.session_timeout),
        }
    }
}

/// What `lock` and `elect` have in common.
#[derive(Args)]
struct WaitingCommand {
    /// Exit with 124 if the lock or leadership is not ours within this time; 0 does not wait
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    timeout: Option<Duration>,

    #[command(flatten)]
    holder: LockedCommand,
}

impl WaitingCommand {
    async fn wait<G>(
        &self,
        context: &Context,
        zk: &Curator,
        at_once: impl Future<Output = curator_recipes::Result<Option<G>>>,
        patiently: impl Future<Output = curator_recipes::Result<G>>,
    ) -> Result<G> {
        let Some(timeout) = self.timeout else { return Ok(patiently.await?) };
        let deadline = Deadline::after(timeout);
        // The first attempt gets at least the connection timeout, so that a free lock is taken
        // however short `--timeout` is.
        let answer = Deadline::after(timeout.max(context.options.connection_timeout)).run(at_once);
        if let Some(guard) = answer.await.transpose()?.flatten() {
            return Ok(guard);
        }
        if !deadline.has_passed()
            && let Some(guard) = deadline.run(patiently).await
        {
            return Ok(guard?);
        }
        let failure = if zk.connection_state().is_some_and(ConnectionState::is_connected) {
            let timeout = humantime::format_duration(timeout);
            Failure::new(Exit::TimedOut, format_args!("still taken after {timeout}"))
        } else {
            Failure::new(Exit::Unavailable, "timed out with no ZooKeeper server connected")
        };
        Err(failure.about(&self.holder.path))
    }

    /// Runs the command, and then drops the guard. That starts the release, and closing the session
    /// waits for it.
    async fn run(
        &self,
        context: &Context,
        zk: &Curator,
        token: Option<FencingToken>,
        guard: Guard,
    ) -> Result {
        let job = self.holder.job(context, zk, token);
        let ended = supervise(context, &guard, job, &mut context.signals.claim_all()?).await;
        let exit = ended.map_err(|failure| failure.about(&self.holder.path))?;
        Err(Failure::silent(exit))
    }
}

#[derive(Args)]
pub(crate) struct Who {
    #[arg(value_parser = parse::path)]
    path: ZPath,
}

impl Who {
    pub(crate) async fn run(self, context: &Context) -> Result {
        for one in participants(&context.zookeeper().await?, &self.path).await? {
            let state = if one.is_holder { "holder" } else { "waiter" };
            let (kind, is_exclusive) = match one.kind {
                NodeKind::Mutex => ("exclusive", true),
                NodeKind::Write => ("write", true),
                NodeKind::Latch => ("leader", true),
                NodeKind::Read => ("shared", false),
                NodeKind::Permit => ("permit", false),
                _ => ("other", false),
            };
            let json = json!({
                "state": state,
                "kind": kind,
                "id": bytes_json(&one.data),
                "node": *one.node,
                "session": one.stat.ephemeral_owner.map(|session| session.to_string()),
                "fencing_token": (one.is_holder && is_exclusive).then_some(one.stat.czxid.0),
            });
            let id = escape::line(&one.data);
            context.out.print(format_args!("{state}\t{kind}\t{}\t{id}", one.node), json)?;
        }
        Ok(())
    }
}
