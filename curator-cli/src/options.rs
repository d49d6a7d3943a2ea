//! The options that all commands take.

use std::time::Duration;

use clap::Args;

use crate::parse;
use crate::security::Security;

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Options {
    /// ZooKeeper servers, such as zk1:2181,zk2:2181[/chroot]
    #[arg(long, global = true, env = "CURATOR_CONNECT", hide_env_values = true)]
    #[arg(value_name = "HOSTS")]
    pub(crate) connect: Option<String>,

    /// The BookKeeper cluster, such as zk://zk1:2181;zk2:2181/ledgers or metadata-store:zk:zk1:2181
    #[arg(long, global = true, env = "CURATOR_LEDGER_URI", hide_env_values = true)]
    #[arg(value_name = "URI")]
    pub(crate) ledger_uri: Option<String>,

    /// Treat every path as relative to this one
    #[arg(long, global = true, value_name = "NS")]
    pub(crate) namespace: Option<String>,

    /// The session timeout to ask the servers for
    #[arg(long, global = true, env = "CURATOR_SESSION_TIMEOUT", value_name = "D")]
    #[arg(default_value = "10s", value_parser = parse::duration)]
    pub(crate) session_timeout: Duration,

    /// How long to try to reach a server
    #[arg(long, global = true, env = "CURATOR_CONNECTION_TIMEOUT", value_name = "D")]
    #[arg(default_value = "10s", value_parser = parse::duration)]
    pub(crate) connection_timeout: Duration,

    /// The largest frame to exchange with bookies; match their nettyMaxFrameSizeBytes [default: 5M]
    #[arg(long, global = true, env = "CURATOR_MAX_FRAME_SIZE", value_name = "SIZE")]
    #[arg(value_parser = parse::size)]
    pub(crate) max_frame_size: Option<usize>,

    /// The largest request to send to ZooKeeper; match the servers' jute.maxbuffer
    #[arg(long, global = true, env = "CURATOR_MAX_REQUEST_BYTES", value_name = "SIZE")]
    #[arg(default_value = "0xfffff", value_parser = parse::size)]
    pub(crate) max_request_bytes: usize,

    /// The largest reply to accept from ZooKeeper [default: 64M]
    #[arg(long, global = true, env = "CURATOR_MAX_REPLY_BYTES", value_name = "SIZE")]
    #[arg(value_parser = parse::size)]
    pub(crate) max_reply_bytes: Option<usize>,

    /// Print one JSON object on each line
    #[arg(long, global = true)]
    pub(crate) json: bool,

    /// Do not ask for confirmation before a destructive action
    #[arg(long, short, global = true)]
    pub(crate) yes: bool,

    #[command(flatten)]
    pub(crate) security: Security,
}
