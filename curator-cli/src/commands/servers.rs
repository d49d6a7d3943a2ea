//! `status`, `ephemerals`, `whoami`, `config` and `reconfig`.

use clap::{ArgGroup, Args};
use curator_recipes::servers::{self, Member, Membership, ServerStatus};
use curator_recipes::{ConnectString, ErrorKind, Identity, Reconfig};
use serde_json::{Value, json};

use super::read::OptionalPath;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::plain;
use crate::parse;
use crate::refusals::Refusals;

#[derive(Args)]
pub(crate) struct Status {
    /// Ask the members that the ZooKeeper cluster lists, instead of the servers of --connect
    #[arg(long)]
    members: bool,
}

impl Status {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let mut addresses = context.hosts()?.parse::<ConnectString>()?.servers().to_vec();
        if self.members {
            let members = servers::membership(&context.zookeeper().await?).await?.members;
            if !members.is_empty() {
                let address = |Member { id, client_address, .. }| {
                    let why = format!(
                        "server {id} publishes no client port; name the servers in --connect"
                    );
                    client_address.ok_or(Failure::new(Exit::Failed, why))
                };
                addresses = members.into_iter().map(address).collect::<Result<_>>()?;
            }
        }
        let (zk, mut result) = (context.unconnected()?, Ok(()));
        for ServerStatus { address, health, .. } in servers::status(&zk, &addresses).await {
            let server = address.to_string();
            let health = match health {
                Ok(health) => health,
                Err(why) => {
                    let json = json!({ "server": server, "role": "unavailable", "error": why });
                    context.out.row(&["server", "role", "error"], json)?;
                    result = Err(Failure::silent(Exit::Unavailable));
                    continue;
                }
            };
            let figures: [(_, Value); 9] = [
                ("lag", health.lag.into()),
                ("connections", health.connections.into()),
                ("outstanding", health.outstanding.into()),
                ("latency_min_ms", health.latency.map(|latency| latency.min).into()),
                ("latency_mean_ms", health.latency.map(|latency| latency.mean).into()),
                ("latency_max_ms", health.latency.map(|latency| latency.max).into()),
                ("nodes", health.nodes.into()),
                ("zxid", health.zxid.map(|zxid| zxid.to_string()).into()),
                ("version", health.version.into()),
            ];
            let known = figures.iter().filter(|(_, value)| !value.is_null());
            let told: Vec<_> =
                known.map(|(name, value)| format!("{name}={}", plain(value))).collect();
            let text = format!("{server}\t{}\t{}", health.role, told.join(" "));
            let names = [("server", server.into()), ("role", health.role.into())];
            context.out.print(text, figures.into_iter().chain(names).collect())?;
        }
        result
    }
}

#[derive(Args)]
pub(crate) struct Ephemerals {
    #[command(flatten)]
    target: OptionalPath,

    /// Only the nodes of this session
    #[arg(long, value_name = "ID", value_parser = parse::hexadecimal)]
    session: Option<i64>,
}

impl Ephemerals {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let found = servers::ephemerals(&context.zookeeper().await?, self.target.path()).await?;
        for (session, paths) in &found.sessions {
            for path in paths.iter().filter(|_| self.session.is_none_or(|id| id == session.0)) {
                let json = json!({ "session": session.to_string(), "path": **path });
                context.out.row(&["session", "path"], json)?;
            }
        }
        let mut refusals = Refusals::default();
        found.refusals.iter().for_each(|refusal| refusals.note(&context.out, Some(refusal)));
        refusals.finish()
    }
}

pub(crate) async fn whoami(context: &Context) -> Result {
    let identities = servers::who_am_i(&context.zookeeper().await?).await?;
    identities.iter().try_for_each(|Identity { scheme, id }| {
        context.out.print(format_args!("{scheme}:{id}"), json!({ "scheme": scheme, "id": id }))
    })
}

pub(crate) async fn config(context: &Context) -> Result {
    let membership = servers::membership(&context.zookeeper().await?).await?;
    if membership.members.is_empty() {
        context.out.note("the server is standalone, so it publishes no members");
    }
    print_membership(context, &membership)
}

fn print_membership(context: &Context, Membership { version, members, .. }: &Membership) -> Result {
    let lines: String = members.iter().map(|member| format!("{}\n", member.line)).collect();
    context.out.document(format!("{lines}version={version:x}\n").as_bytes(), || {
        let member = |member: &Member| {
            let role = if member.is_observer { "observer" } else { "participant" };
            let address = member.client_address.as_ref().map(ToString::to_string);
            json!({ "id": member.id, "role": role, "client_address": address, "line": member.line })
        };
        json!({ "version": format!("{version:x}"), "members": members.iter().map(member).collect::<Value>() })
    })
}

#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
pub(crate) struct Reconfigure {
    /// Add a server, or change one: `ID=HOST:PORT:PORT[:observer];CLIENT_PORT`, in quotes
    #[arg(long, group = "change", value_name = "MEMBER", value_delimiter = ',')]
    add: Vec<Member>,

    /// Remove a server
    #[arg(long, group = "change", value_name = "ID", value_delimiter = ',')]
    remove: Vec<u64>,

    /// Replace all the members
    #[arg(long, group = "change", value_name = "MEMBER", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["add", "remove"])]
    members: Vec<Member>,

    /// Fail unless this is the version that `config` prints
    #[arg(long, value_name = "VERSION", value_parser = parse::hexadecimal)]
    if_version: Option<i64>,
}

impl Reconfigure {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let lines = |members: Vec<Member>| members.into_iter().map(|member| member.line).collect();
        let change = match self.members.is_empty() {
            true => Reconfig::Incremental { joining: lines(self.add), leaving: self.remove },
            false => Reconfig::Members(lines(self.members)),
        };
        let changed =
            servers::reconfigure(&context.zookeeper().await?, change, self.if_version).await;
        let membership = changed.map_err(|error| match error.kind() {
            ErrorKind::NoAuth => error
                .with_detail("log in as the super user, or as one who may write /zookeeper/config"),
            ErrorKind::ReconfigDisabled => error.with_detail("they need reconfigEnabled=true"),
            _ => error,
        })?;
        print_membership(context, &membership)
    }
}
