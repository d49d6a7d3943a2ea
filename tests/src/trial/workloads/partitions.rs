//! Partitions that the clients share. Each owner counts on from its predecessor's checkpoint.

use curator_recipes::partitions::{Partition, Partitioner};
use futures::stream::FuturesUnordered;

use super::prelude::*;
use crate::trial::history::Time;

const CHECKPOINT: Work = Work("Checkpoint");

/// A partition has one owner at a time, no checkpoint is lost, and the shares end up even.
const PARTITIONS: Rule = Rule("Partitions");

const PATH: &str = "/chaos/partitions";
const COUNT: u32 = 9;

#[derive(Serialize, Deserialize)]
enum Note {
    /// A client believed from `from` to `until` that the partition was its own.
    Owned { name: String, token: i64, session: Option<i64>, from: Time, until: Time },
    /// A checkpoint was confirmed.
    Stored { name: String, count: u64 },
    /// How many partitions a resting client has.
    Share(usize),
}

#[derive(Debug)]
pub(super) struct Partitions;

#[async_trait(?Send)]
impl Workload for Partitions {
    fn works(&self) -> Vec<Work> {
        vec![CHECKPOINT]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        Ok(Partitioner::new(&auditor.zk, PATH)?.set_count(COUNT).await?)
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        // A client that is started again is the same worker.
        let machine = worker.history.name.split('.').next().unwrap_or_default();
        let builder = Partitioner::new(&worker.zk, PATH)?.worker(machine);
        let builder = builder.handover_timeout(about(1000));
        let builder = builder.restart_grace(about(2000) * fastrand::u32(..2));
        let mut member = loop {
            match builder.clone().await {
                Ok(member) => break member,
                Err(_) => sleep_about(500).await,
            }
        };
        let (mut owned, mut reports) = (FuturesUnordered::new(), tokio::time::interval(REPORT));
        loop {
            tokio::select! {
                biased;
                Some(()) = owned.next() => {}
                gained = member.next() => owned.push(own(worker, gained.ok_or("it has closed")?)),
                _ = reports.tick() => worker.history.note(&Note::Share(owned.len())),
            }
        }
    }

    async fn inspect(&self, _: &Auditor<'_>, history: &[Record]) -> Result<usize> {
        Ok(imbalance(history))
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        // A client gets no warning when its session is closed from outside, so its terms may
        // overlap with others and are not checked.
        let evicted = index.records.iter().filter_map(|record| match record.event {
            Event::Evicting(session) => Some(Some(session)),
            _ => None,
        });
        let evicted: BTreeSet<_> = evicted.collect();
        let (mut terms, mut stored) = (BTreeMap::new(), BTreeSet::new());
        for (_, note) in notes(index.records) {
            match note {
                Note::Owned { name, token, session, from, until }
                    if !evicted.contains(&session) =>
                {
                    terms.insert((name, token), from..until);
                }
                Note::Stored { name, count } if !stored.insert((name.clone(), count)) => {
                    findings.add(PARTITIONS, format!("{name} was counted to {count} twice"));
                }
                _ => {}
            }
        }
        for (old, new) in terms.iter().zip(terms.iter().skip(1)) {
            if old.0.0 == new.0.0 && old.1.end > new.1.start {
                findings.add(PARTITIONS, format!("{old:?} had not ended before {new:?}"));
            }
        }
        if imbalance(index.records) > 0 {
            findings.add(PARTITIONS, format!("the shares are {:?}", shares(index.records)));
        }
    }
}

/// How many partitions each surviving client had, just before the first of them dropped its
/// recipes.
fn shares(history: &[Record]) -> Vec<usize> {
    let mut latest = BTreeMap::new();
    for (Record { at, by, .. }, note) in notes(history) {
        if let Note::Share(share) = note {
            latest.entry(by.as_str()).or_insert_with(Vec::new).push((*at, share));
        }
    }
    let reports: Vec<_> = resting(history).filter_map(|client| latest.get(client)).collect();
    let end = reports.iter().filter_map(|it| Some(it.last()?.0)).min().unwrap_or_default();
    reports.iter().filter_map(|it| Some(it.iter().rfind(|report| report.0 <= end)?.1)).collect()
}

fn imbalance(history: &[Record]) -> usize {
    let shares = shares(history);
    let Some((least, most)) = shares.iter().min().zip(shares.iter().max()) else { return 0 };
    (most - least).saturating_sub(1) + shares.iter().sum::<usize>().abs_diff(COUNT as usize)
}

async fn own(worker: &Worker, partition: Partition) {
    let (from, session) = (history::now(), worker.zk.session().id().map(|id| id.0));
    let (name, token) = (partition.name(), partition.fencing_token().get());
    let watch = async {
        loop {
            let until = history::now();
            if !partition.is_held() {
                break;
            }
            worker.history.note(&Note::Owned { name: name.into(), token, session, from, until });
            sleep(Duration::from_millis(400)).await;
        }
    };
    let work = async {
        let counting = async {
            while !partition.should_stop() {
                sleep_about(1000).await;
                // The owner may lose the partition during the sleep. It writes all the same, and
                // that write must then be refused.
                count(worker, &partition).await;
            }
            Ok(())
        };
        _ = worker.until_rest(counting).await;
        _ = partition.handover_requested().await;
    };
    tokio::select! {
        biased;
        () = work => {}
        () = watch.then(|()| std::future::pending()) => {}
    }
}

async fn count(worker: &Worker, partition: &Partition) {
    let operation = worker.begin(CHECKPOINT);
    let counted = async {
        let stored = partition.checkpoint().await?.unwrap_or_default();
        let count = value_of(&stored).parse().unwrap_or(0_u64) + 1;
        partition.set_checkpoint(count.to_string()).await.map(|()| count)
    };
    if let Some(count) = operation.end(counted.await) {
        worker.history.note(&Note::Stored { name: partition.name().into(), count });
    }
}

#[test]
fn two_owners_a_lost_checkpoint_or_uneven_shares_fail() {
    let check = |broken, notes: &[(&str, Note)]| {
        crate::trial::check::tests::check(broken, |history| {
            for (by, note) in notes {
                history.note(10, by, note);
                if matches!(note, Note::Share(_)) {
                    history.add(10, by, Event::Resting);
                }
            }
        });
    };
    let owned = |token, from, until| {
        ("a", Note::Owned { name: "0".into(), token, session: None, from, until })
    };
    let stored = |count| ("a", Note::Stored { name: "0".into(), count });
    check(&[], &[owned(1, 0, 5), owned(2, 6, 9), stored(1), stored(2)]);
    check(&[], &[("a", Note::Share(4)), ("b", Note::Share(5))]);
    check(&[PARTITIONS], &[owned(1, 0, 7), owned(2, 6, 9)]);
    check(&[PARTITIONS], &[stored(1), stored(1)]);
    check(&[PARTITIONS], &[("a", Note::Share(3)), ("b", Note::Share(6))]);
    check(&[PARTITIONS], &[("a", Note::Share(4)), ("b", Note::Share(4))]);
}
