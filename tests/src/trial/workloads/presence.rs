//! Persistent nodes, group members and service instances, which clients delete from under each other.
//!
//! Once all have stopped writing, each living client must have exactly one of each, and killed
//! clients none. Every client must see them all.

use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};
use curator_recipes::nodes::{GroupMember, PersistentNode};
use curator_recipes::{CreateMode, ErrorKind, unless};

use super::prelude::*;

const UPDATE: Work = Work("PresenceUpdate");
const PRESENCE: Rule = Rule("Presence");

const NODES: &str = "/chaos/presence/nodes";
const GROUP: &str = "/chaos/presence/group";
const SERVICES: &str = "/chaos/presence/services";
const SERVICE: &str = "work";

#[derive(Debug)]
pub(super) struct Presence;

/// The clients that somebody finds in one of the three places, sorted.
#[derive(Serialize, Deserialize)]
struct Seen {
    place: String,
    clients: Vec<String>,
}

fn note(history: &history::Recorder, place: &str, clients: impl Iterator<Item = String>) {
    let mut clients: Vec<_> = clients.collect();
    clients.sort();
    history.note(&Seen { place: place.into(), clients });
}

/// Compares the last thing that each client saw in each place with the list of living clients, and
/// describes each difference.
fn differences(history: &[Record]) -> Vec<String> {
    let mut expected: Vec<_> = resting(history).collect();
    expected.sort_unstable();
    let seen =
        notes(history).map(|(record, Seen { place, clients })| ((&record.by, place), clients));
    let last = seen.collect::<BTreeMap<_, _>>().into_iter();
    let wrong = last.filter(|(_, clients)| *clients != expected);
    wrong.map(|((by, place), clients)| format!("{by} found {clients:?} in {place}")).collect()
}

#[async_trait(?Send)]
impl Workload for Presence {
    fn works(&self) -> Vec<Work> {
        vec![UPDATE]
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let Worker { zk, history, .. } = worker;
        let name = history.name.as_str();
        let keep = || {
            let node = PersistentNode::builder(zk, format!("{NODES}/{name}-")).data(name);
            let modes = [CreateMode::Ephemeral, CreateMode::EphemeralSequential];
            node.mode(modes[fastrand::usize(..2)]).start()
        };
        let mut node = keep()?;
        let discovery = ServiceDiscovery::new(zk, SERVICES)?;
        let provider = discovery.provider(SERVICE).start()?;
        let member = until_ok(async || GroupMember::join(zk, GROUP, name, "").await).await;
        let instance = || ServiceInstance::new(SERVICE, name, 1);
        let mut registration = until_ok(async || discovery.register(instance()).await).await;
        let meddling = async {
            loop {
                sleep_about(1500).await;
                let operation = worker.begin(UPDATE);
                operation.end(match fastrand::u8(..5) {
                    0 => std::mem::replace(&mut node, keep()?).close().await,
                    1 => node.set_data(name).await,
                    2 => member.set_data(&operation.name).await,
                    3 => registration.update(|it| it.port = Some(fastrand::u16(1..))).await,
                    _ => delete_any(worker).await,
                });
            }
        };
        worker.until_rest(meddling).await?;
        loop {
            note(history, GROUP, member.members().into_keys());
            let instances = provider.instances().into_iter();
            note(history, SERVICES, instances.filter_map(|it| it.value().address.clone()));
            sleep(REPORT).await;
        }
    }

    async fn inspect(&self, auditor: &Auditor<'_>, history: &[Record]) -> Result<usize> {
        let mut owners = Vec::new();
        for path in auditor.children(NODES).await? {
            let node = unless(ErrorKind::NoNode, auditor.zk.get(path).await)?;
            owners.extend(node.map(|node| value_of(&node.data)));
        }
        let members = auditor.children(GROUP).await?.into_iter();
        note(auditor.history, GROUP, members.map(|path| path[GROUP.len() + 1..].into()));
        note(auditor.history, NODES, owners.into_iter());
        // What was just noted is judged in the next call.
        let is_first = !notes::<Seen>(history).any(|(it, _)| it.by == auditor.history.name);
        Ok(if is_first { usize::MAX } else { differences(history).len() })
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        // The history is checked only up to the conductor's last look. After that the clients drop
        // their recipes, so the others rightly see them go.

        let seen = notes::<Seen>(index.records).filter(|(record, _)| record.by == "conductor");
        let end = seen.last().map_or(0, |(record, _)| record.at);
        let history = &index.records[..index.records.partition_point(|record| record.at <= end)];
        differences(history).into_iter().for_each(|detail| findings.add(PRESENCE, detail));
    }
}

async fn until_ok<T>(attempt: impl AsyncFn() -> curator_recipes::Result<T>) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(_) => sleep_about(500).await,
        }
    }
}

async fn delete_any(worker: &Worker) -> curator_recipes::Result<()> {
    let places = [NODES.into(), GROUP.into(), format!("{SERVICES}/{SERVICE}")];
    let place = &places[fastrand::usize(..places.len())];
    match fastrand::choice(worker.zk.children(place).await?.names) {
        Some(name) => worker.zk.delete(format!("{place}/{name}")).quiet().await,
        None => Ok(()),
    }
}

#[test]
fn a_client_that_is_missing_doubled_or_dead_fails() {
    let (us, dead) = ("rust-0.1", "rust-1.1");
    let wrong = &[PRESENCE][..];
    for (found, broken) in
        [(&[us][..], &[][..]), (&[], wrong), (&[us, us], wrong), (&[us, dead], wrong)]
    {
        crate::trial::check::tests::check(broken, |history| {
            history.add(70, us, Event::Resting);
            let clients = found.iter().map(|&name| name.into()).collect();
            history.note(80, "conductor", &Seen { place: NODES.into(), clients });
        });
    }
}
