//! A writer, two recoverers and a reader under loss, delay, reordering, corruption and crashes.

use std::time::Duration;

use fastrand::Rng;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::{Fate, MS, Message, SECOND, Sim, WRITER, Weather};
use crate::model::settings::Settings;
use crate::replication::{Durability, Until};
use crate::{BookieError, Quorum};

/// Things start within so many milliseconds, a few round trips, so that they overlap.
const SPAN: u32 = 60;

#[derive(Clone, Debug)]
struct Scenario {
    spares: usize,
    deferred_sync: bool,
    /// Whether the caller chooses the ids, which the times of the appends then shuffle.
    advanced: bool,
    small_buffers: bool,
    /// When, and how many bytes.
    appends: Vec<(u32, usize)>,
    forces: Vec<u32>,
    close: Option<u32>,
    writer_crash: Option<u32>,
    /// When each starts, and how long it lives if it crashes.
    recoverers: [(u32, Option<u32>); 2],
    reader: u32,
    /// Which bookie is down from when, for how long.
    outages: Vec<(usize, u32, u32)>,
    /// Percentages of messages.
    loss: u32,
    delay: u32,
    seed: u64,
}

prop_compose! {
    fn scenario()(
        spares in 0..3usize,
        (deferred_sync, advanced) in (prop::bool::weighted(0.15), prop::bool::weighted(0.2)),
        small_buffers in prop::bool::weighted(0.2),
        appends in vec((0..SPAN, 0..40usize), 0..16),
        forces in vec(0..SPAN, 0..3),
        (close, writer_crash) in (option::weighted(0.3, 0..2 * SPAN), option::weighted(0.2, 0..SPAN)),
        recoverers in prop::array::uniform2((0..2 * SPAN, option::weighted(0.3, 0..SPAN))),
        reader in 0..SPAN,
        outages in vec((0..7usize, 0..2 * SPAN, prop_oneof![1..SPAN, Just(60_000)]), 0..3),
        (loss, delay) in (0..30u32, 0..40u32),
        seed: u64,
    ) -> Scenario {
        Scenario {
            spares, deferred_sync, advanced, small_buffers, appends, forces, close, writer_crash,
            recoverers, reader, outages, loss, delay, seed,
        }
    }
}

fn weather(scenario: &Scenario) -> Weather {
    let Scenario { outages, loss, delay, seed, .. } = scenario.clone();
    let mut rng = Rng::with_seed(seed);
    Box::new(move |message: &Message<'_>| {
        let is_down = message.to.is_some_and(|(to, _)| {
            outages.iter().any(|&(bookie, from, length)| {
                bookie == to && (from * MS..(from + length) * MS).contains(&message.at)
            })
        });
        let mut latency = || {
            let most = if rng.u32(..100) < delay { SPAN * 1000 } else { 2000 };
            Duration::from_micros(rng.u32(1..most).into())
        };
        let (there, back) = (latency(), latency());
        if !is_down && rng.u32(..100) >= loss {
            return Fate::Served(there, back);
        }
        let arrives = (!is_down && rng.bool()).then_some(there);
        match rng.u32(..8) {
            0 if !is_down => Fate::Corrupted(there, back, rng.usize(..3)),
            1 => Fate::Failed { error: BookieError::Timeout, fails: 10 * SECOND, arrives },
            _ => Fate::Failed {
                error: BookieError::Disconnected("cut".into()),
                fails: back,
                arrives,
            },
        }
    })
}

fn run(quorum: Quorum, scenario: &Scenario) {
    let mut settings = Settings::default();
    if scenario.small_buffers {
        (settings.max_pending_bytes, settings.read_ahead_bytes) = (100, 300);
    }
    let durability = if scenario.deferred_sync { Durability::Deferred } else { Durability::Synced };
    let mut sim = Sim::new(quorum, scenario.spares, durability, settings);
    sim.weather = weather(scenario);
    for (index, &(at, size)) in scenario.appends.iter().enumerate() {
        let id = scenario.advanced.then_some(index);
        sim.after(at * MS, move |sim| sim.append(id, size));
    }
    scenario.forces.iter().for_each(|&at| sim.after(at * MS, Sim::force));
    scenario.close.iter().for_each(|&at| sim.after(at * MS, Sim::close));
    scenario.writer_crash.iter().for_each(|&at| sim.after(at * MS, |sim| sim.crash(WRITER)));
    for (at, life) in scenario.recoverers {
        sim.after(at * MS, move |sim| {
            let recoverer = sim.recover();
            life.iter().for_each(|&life| sim.after(life * MS, move |sim| sim.crash(recoverer)));
        });
    }
    sim.after(scenario.reader * MS, |sim| _ = sim.read(Until::Closed));
    for &(bookie, from, _) in &scenario.outages {
        sim.after(from * MS, move |sim| sim.restart(bookie));
    }
    // Most runs are over in a second. Some go on, to let the timeouts and deadlines pass.
    sim.run_for(if scenario.seed.is_multiple_of(8) { 45 * SECOND } else { SECOND });
    sim.settle();
}

proptest! {
    #![proptest_config(curator_test::proptest_config(200))]

    /// Each scenario is run on all 35 quorum shapes of up to 5 bookies.
    #[test]
    fn acknowledged_entries_survive_all_agree_and_everything_ends(scenario in scenario()) {
        for ensemble in 1..=5 {
            for write in 1..=ensemble {
                for ack in 1..=write {
                    let quorum = Quorum::new(ensemble, write, ack).unwrap();
                    let outcome = std::panic::catch_unwind(|| run(quorum, &scenario));
                    prop_assert!(outcome.is_ok(), "failed on {quorum}");
                }
            }
        }
    }
}
