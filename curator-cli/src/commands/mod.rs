//! The commands. Each module defines the arguments of a few related commands, and runs them.

mod acl;
mod admin;
mod completions;
mod copy;
mod cron;
mod dev_server;
mod dlog;
mod ledger;
mod lock;
mod log;
mod quota;
mod read;
mod remove;
mod search;
mod servers;
mod watch;
mod write;

use clap::Subcommand;

use crate::context::Context;
use crate::failure::Result;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List a node's children
    Ls(read::Ls),
    /// List a node and everything below it
    Tree(read::Tree),
    /// Show a node's metadata
    Stat(read::Stat),
    /// Print a node's data
    Get(read::Get),
    /// Replace a node's data
    Set(write::Set),
    /// Create a node, and print its path
    Create(write::Create),
    /// Delete a node
    Rm(remove::Rm),
    /// Show or replace a node's access control list
    #[command(subcommand)]
    Acl(acl::AclCommand),
    /// List the nodes of a tree that meet conditions
    Find(search::Find),
    /// Count the nodes and bytes of a tree
    Du(search::Du),
    /// Print a tree with its data and ACLs, for `import`
    Export(copy::Export),
    /// Recreate a tree from what `export` printed
    Import(copy::Import),
    /// Copy a node or a tree, within a ZooKeeper cluster or to another
    Cp(copy::Cp),
    /// Compare a tree with another, or with an export
    Diff(copy::Diff),
    /// Print the current nodes, and then each change
    Watch(watch::Watch),
    /// Run a command while holding a lock
    Lock(lock::Lock),
    /// Run a command once elected leader
    Elect(lock::Elect),
    /// Run a command at intervals or cron times, each time on only one of the hosts that use the
    /// path
    Cron(cron::Cron),
    /// Show when a schedule last ran, and how that ended
    LastRun(cron::LastRun),
    /// List the holders and waiters of a lock or an election
    Who(lock::Who),
    /// Show each server's role, lag, connections and latency
    Status(servers::Status),
    /// List the ephemeral nodes of each session
    Ephemerals(servers::Ephemerals),
    /// Show the identities that the server has accepted from this client
    Whoami,
    /// Show, set or remove the limits on a tree's size
    #[command(subcommand)]
    Quota(quota::QuotaCommand),
    /// Show the members of the ZooKeeper cluster
    Config,
    /// Add, change or remove members of the ZooKeeper cluster
    Reconfig(servers::Reconfigure),
    /// Run commands in one session, typed or from stdin
    Shell(crate::shell::Shell),
    /// Write, read and manage ledgers
    #[command(subcommand)]
    Ledger(ledger::LedgerCommand),
    /// Append to, read and manage named logs
    #[command(subcommand)]
    Log(log::LogCommand),
    /// Append to and read the streams of Java's DistributedLog
    #[command(subcommand)]
    Dlog(dlog::DlogCommand),
    /// Examine, test, recover and retire bookies
    #[command(subcommand)]
    Bookie(admin::Bookie),
    /// Create, examine and remove a BookKeeper cluster, and control its autorecovery
    #[command(subcommand)]
    Cluster(admin::Cluster),
    /// Read the files of a bookie on this host, and prepare its directories
    #[command(subcommand)]
    Disk(admin::Disk),
    /// Call a bookie's admin REST API
    Rest(admin::Rest),
    /// Say what is wrong with ZooKeeper, the bookies or their cookies, and what to do
    Doctor(admin::Doctor),
    /// Run an in-memory ZooKeeper server, and bookies, for tests and trying things out
    DevServer(dev_server::DevServer),
    /// Print a completion script for a shell
    Completions(completions::Completions),
}

impl Command {
    /// Whether a node's data, which may be a secret, is among the arguments.
    pub(crate) fn has_data(&self) -> bool {
        matches!(self, Self::Set(write::Set { data, .. }) | Self::Create(write::Create { data, .. }) if data.is_argument())
    }

    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Ls(command) => command.run(context).await,
            Self::Tree(command) => command.run(context).await,
            Self::Stat(command) => command.run(context).await,
            Self::Get(command) => command.run(context).await,
            Self::Set(command) => command.run(context).await,
            Self::Create(command) => command.run(context).await,
            Self::Rm(command) => command.run(context).await,
            Self::Acl(command) => command.run(context).await,
            Self::Find(command) => command.run(context).await,
            Self::Du(command) => command.run(context).await,
            Self::Export(command) => command.run(context).await,
            Self::Import(command) => command.run(context).await,
            Self::Cp(command) => command.run(context).await,
            Self::Diff(command) => command.run(context).await,
            Self::Watch(command) => command.run(context).await,
            Self::Lock(command) => command.run(context).await,
            Self::Elect(command) => command.run(context).await,
            Self::Cron(command) => command.run(context).await,
            Self::LastRun(command) => command.run(context).await,
            Self::Who(command) => command.run(context).await,
            Self::Status(command) => command.run(context).await,
            Self::Ephemerals(command) => command.run(context).await,
            Self::Whoami => servers::whoami(context).await,
            Self::Quota(command) => command.run(context).await,
            Self::Config => servers::config(context).await,
            Self::Reconfig(command) => command.run(context).await,
            Self::Shell(command) => Box::pin(command.run(context)).await,
            Self::Ledger(command) => command.run(context).await,
            Self::Log(command) => command.run(context).await,
            Self::Dlog(command) => command.run(context).await,
            Self::Bookie(command) => command.run(context).await,
            Self::Cluster(command) => command.run(context).await,
            Self::Disk(command) => command.run(context).await,
            Self::Rest(command) => command.run(context).await,
            Self::Doctor(command) => command.run(context).await,
            Self::DevServer(command) => command.run(context).await,
            Self::Completions(command) => command.run(context),
        }
    }
}
