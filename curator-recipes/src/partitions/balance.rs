//! Computes which worker should own which partitions. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::layout::Share;

/// Each worker's share, by the worker's escaped name.
pub(super) type Plan = BTreeMap<String, Share>;

/// Computes a plan in which each worker's share is proportional to its weight, to within one
/// partition. Among such plans it picks one that takes the fewest partitions away from their owners
/// in `old`.
pub(super) fn balance(partitions: &Share, weights: &BTreeMap<String, u32>, old: &Plan) -> Plan {
    let total: u64 = weights.values().copied().map(u64::from).sum();
    if total == 0 {
        return Plan::new();
    }
    // If a coordinator died between two writes, `old` can have a partition in two shares. Taking
    // partitions out of `free` leaves each with only the first of its workers.
    let mut free: BTreeSet<_> = partitions.iter().collect();
    let mut workers: Vec<_> = (weights.iter())
        .map(|(name, &weight)| {
            let held = old.get(name).into_iter().flatten().filter(|it| free.remove(it));
            let exact = partitions.len() as u64 * u64::from(weight);
            Worker {
                name,
                held: held.collect(),
                quota: (exact / total) as usize,
                remainder: exact % total,
            }
        })
        .collect();

    // Rounding the quotas down leaves some partitions over. They go first to the workers that would
    // otherwise have to give up a partition.
    let left_over = partitions.len() - workers.iter().map(|worker| worker.quota).sum::<usize>();
    workers.sort_by_key(|it| (it.remainder == 0, it.held.len() <= it.quota, Reverse(it.remainder)));
    workers[..left_over].iter_mut().for_each(|worker| worker.quota += 1);

    for worker in &mut workers {
        free.extend(worker.held.drain(worker.quota.min(worker.held.len())..));
    }
    let mut free = free.into_iter();
    let shares = workers.into_iter().filter(|worker| worker.quota > 0).map(|worker| {
        let gained = free.by_ref().take(worker.quota - worker.held.len());
        (worker.name.clone(), worker.held.into_iter().chain(gained).cloned().collect())
    });
    shares.collect()
}

struct Worker<'a> {
    name: &'a String,
    held: Vec<&'a String>,
    quota: usize,
    /// The fraction that was cut off when the quota was rounded down, multiplied by the sum of all
    /// weights.
    remainder: u64,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn numbered(count: usize) -> Share {
        (0..count).map(|number| number.to_string()).collect()
    }

    fn team(weights: &[u32]) -> BTreeMap<String, u32> {
        weights.iter().enumerate().map(|(index, &weight)| (format!("w{index}"), weight)).collect()
    }

    /// How many partitions each worker of `old` has lost in `new`.
    fn losses(old: &Plan, new: &Plan) -> BTreeMap<String, usize> {
        let kept = |name| new.get(name).cloned().unwrap_or_default();
        old.iter().map(|(name, share)| (name.clone(), (share - &kept(name)).len())).collect()
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(128))]

        #[test]
        fn shares_follow_the_weights_and_then_stay(
            rounds in prop::collection::vec((0..80usize, prop::collection::vec(0..5u32, 1..7)), 1..5),
        ) {
            let mut plan = Plan::new();
            for (count, weights) in rounds {
                let (partitions, team) = (numbered(count), team(&weights));
                plan = balance(&partitions, &team, &plan);
                let total = weights.iter().sum::<u32>() as usize;
                let mut all: Vec<_> = plan.values().flatten().cloned().collect();
                all.sort();
                prop_assert!(all.iter().eq(partitions.iter().filter(|_| total > 0)));
                for (name, &weight) in team.iter().filter(|_| total > 0) {
                    let share = plan.get(name).map_or(0, Share::len);
                    prop_assert!((share * total).abs_diff(count * weight as usize) < total);
                }
                prop_assert_eq!(&balance(&partitions, &team, &plan), &plan);
            }
        }

        #[test]
        fn a_join_or_a_leave_moves_only_what_it_must(count in 0..200usize, workers in 1..12usize) {
            let (partitions, mut team) = (numbered(count), team(&vec![1; workers]));
            let before = balance(&partitions, &team, &Plan::new());
            team.insert("new".into(), 1);
            let joined = balance(&partitions, &team, &before);
            prop_assert_eq!(losses(&before, &joined).values().sum::<usize>(), count / (workers + 1));

            team.remove("w0");
            let mut lost = losses(&joined, &balance(&partitions, &team, &joined));
            lost.remove("w0");
            prop_assert!(lost.values().all(|&count| count == 0));
        }
    }

    #[test]
    fn a_partition_in_two_shares_ends_up_in_one() {
        let old = Plan::from([("w0".into(), numbered(2)), ("w1".into(), numbered(2))]);
        let new = balance(&numbered(2), &team(&[1, 1]), &old);
        assert_eq!(new.values().flatten().collect::<Vec<_>>(), ["0", "1"]);
    }
}
