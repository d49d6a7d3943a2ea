//! The commands. Each module holds the arguments of some, and runs them.

mod acl;
mod admin;
mod completions;
mod dev_server;
mod ledger;
mod lock;
mod log;
mod read;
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
    Rm(write::Rm),
    /// Show or replace a node's access control list
    #[command(subcommand)]
    Acl(acl::AclCommand),
    /// Print the current nodes, and then each change
    Watch(watch::Watch),
    /// Run a command while holding a lock
    Lock(lock::Lock),
    /// Run a command once elected leader
    Elect(lock::Elect),
    /// List the holders and waiters of a lock or an election
    Who(lock::Who),
    /// Write, read and manage ledgers
    #[command(subcommand)]
    Ledger(ledger::LedgerCommand),
    /// Append to, read and manage named logs
    #[command(subcommand)]
    Log(log::LogCommand),
    /// Examine, test, recover and retire bookies
    #[command(subcommand)]
    Bookie(admin::Bookie),
    /// Make, examine and remove a BookKeeper cluster, and steer its autorecovery
    #[command(subcommand)]
    Cluster(admin::Cluster),
    /// Say what is wrong with ZooKeeper, the bookies or their cookies, and what to do
    Doctor(admin::Doctor),
    /// Run an in-memory ZooKeeper server, and bookies, for tests and trying things out
    DevServer(dev_server::DevServer),
    /// Print a completion script for a shell
    Completions(completions::Completions),
}

impl Command {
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
            Self::Watch(command) => command.run(context).await,
            Self::Lock(command) => command.run(context).await,
            Self::Elect(command) => command.run(context).await,
            Self::Who(command) => command.run(context).await,
            Self::Ledger(command) => command.run(context).await,
            Self::Log(command) => command.run(context).await,
            Self::Bookie(command) => command.run(context).await,
            Self::Cluster(command) => command.run(context).await,
            Self::Doctor(command) => command.run(context).await,
            Self::DevServer(command) => command.run(context).await,
            Self::Completions(command) => command.run(context),
        }
    }
}
