//! Every copy that the metadata names is stored, or Java's auditor can tell that it is not.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::{Fate, MS, SECOND, Sim, WRITER, bookie_id, bookie_index};
use crate::bookie::{AddKind, Request, Tag};
use crate::model::settings::Settings;
use crate::replication::gaps::MAX_METADATA_BYTES;
use crate::replication::{Durability, Until};
use crate::{BookieError, Quorum};

impl Sim {
    /// Counts the copies up to `end` that bookies lack, and panics if the auditor would miss one.
    /// It asks a bookie only for the first and the last entry that it should have of a fragment.
    #[track_caller]
    pub(super) fn audit(&self, end: i64) -> usize {
        let (metadata, mut missing) = (&self.store.metadata, 0);
        for fragment in &metadata.fragments {
            let last = metadata.fragment_end(fragment.first_entry).unwrap_or(end).min(end);
            for (position, bookie) in fragment.ensemble.iter().enumerate() {
                let held: Vec<_> = (fragment.first_entry.wire()..=last)
                    .filter(|&entry| metadata.quorum.replica(entry, position).is_some())
                    .map(|entry| self.bookies[bookie_index(bookie)].has_synced(entry))
                    .collect();
                let lacks = held.iter().filter(|is_held| !**is_held).count();
                let seems_whole = held.first() == Some(&true) && held.last() == Some(&true);
                assert!(lacks == 0 || !seems_whole, "{bookie} hides a hole: {held:?} {metadata:?}");
                missing += lacks;
            }
        }
        missing
    }

    /// Appends one entry after another.
    pub(super) fn trickle(&mut self, entries: usize, pause: Duration) {
        for _ in 0..entries {
            self.append(None, 10);
            self.run_for(pause);
        }
    }

    #[track_caller]
    fn close_and_audit(&mut self) -> usize {
        self.close();
        self.run_for(5 * SECOND);
        let closed = self.clients[WRITER].outcome.clone().unwrap().unwrap();
        assert_eq!(closed.metadata.end(), Some(self.payloads.len() as i64 - 1));
        self.audit(self.confirmed)
    }
}

#[test]
fn a_bookie_that_was_away_for_a_moment_gets_its_entries_from_memory() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.trickle(10, 10 * MS);
    sim.afflict(&[0], Fate::REFUSED);
    sim.trickle(30, 10 * MS);
    sim.afflict(&[], Fate::REFUSED);
    sim.trickle(100, 10 * MS);
    assert_eq!((sim.audit(sim.confirmed), sim.store.version.number), (0, 0));
}

#[test]
fn a_long_gap_shows_while_it_is_open_and_is_filled_when_the_bookie_is_back() {
    for (ensemble, write) in [(3, 3), (5, 3)] {
        let mut sim = Sim::with(ensemble, write, 2, 0);
        sim.trickle(100, 10 * MS);
        sim.afflict(&[0], Fate::REFUSED);
        sim.trickle(300, 10 * MS);
        assert_eq!(sim.audit(sim.confirmed), 300 * write / ensemble);
        assert_eq!(sim.first_entries().len(), 2, "one edge is enough, however long the gap");
        sim.afflict(&[], Fate::REFUSED);
        while sim.store.version.number == 1 {
            sim.trickle(1, 5 * MS);
        }
        for _ in 0..20 {
            sim.trickle(1, MS);
            sim.audit(sim.confirmed);
        }
        sim.run_for(10 * MS);
        assert_eq!((sim.audit(sim.confirmed), sim.first_entries().len()), (0, 3));
    }
}

#[test]
fn a_close_fills_the_gap_of_a_bookie_that_has_just_come_back() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.afflict(&[0], Fate::REFUSED);
    sim.trickle(500, 10 * MS);
    sim.afflict(&[], Fate::REFUSED);
    assert_eq!(sim.close_and_audit(), 0);
}

#[test]
fn a_close_does_not_wait_for_a_bookie_that_is_down() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.trickle(5, 10 * MS);
    sim.afflict(&[0], Fate::REFUSED);
    sim.trickle(500, 10 * MS);
    sim.close();
    sim.run_for(10 * MS);
    assert!(sim.store.metadata.is_closed());
    assert_eq!(sim.audit(504), 500);
}

#[test]
fn a_gap_stays_visible_wherever_the_writer_dies_while_filling_it() {
    for dies_at in 0..30 {
        let mut sim = Sim::with(3, 3, 2, 0);
        sim.trickle(5, 10 * MS);
        sim.afflict(&[0], Fate::REFUSED);
        sim.trickle(300, 10 * MS);
        // One entry in the middle is refused for good.
        sim.script(|_, bookie, request| match (bookie, request.tag()) {
            (0, Tag::Add(290)) => Fate::REFUSED,
            _ => Fate::PROMPT,
        });
        sim.close();
        sim.run_for(dies_at * MS);
        sim.crash(WRITER);
        let end = sim.settle();
        sim.audit(end);
    }
}

#[test]
fn refused_adds_are_sent_again() {
    let mut sim = Sim::with(3, 3, 2, 0);
    let mut rng = fastrand::Rng::with_seed(1);
    sim.weather = Box::new(move |message| match message.to {
        Some((2, Request::Add { .. })) if rng.u32(..50) == 0 => {
            Fate::Failed { error: BookieError::Overloaded, fails: MS, arrives: None }
        }
        _ => Fate::PROMPT,
    });
    (0..10).for_each(|_| sim.burst(300));
    assert_eq!(sim.close_and_audit(), 0);
}

#[test]
fn a_replaced_bookie_that_stored_a_later_entry_hides_no_hole() {
    let mut sim = Sim::with(3, 3, 2, 1);
    sim.script(|_, bookie, request| match (bookie, request.tag()) {
        (2, Tag::Add(3)) => Fate::REFUSED,
        _ => Fate::PROMPT,
    });
    sim.burst(8);
    assert_eq!(sim.store.metadata.last_fragment().ensemble[2], bookie_id(3));
    assert_eq!(sim.close_and_audit(), 1);
}

/// An overloaded bookie refuses some entries and stores the last, but its answer is lost.
#[test]
fn a_gap_whose_last_entry_may_be_stored_is_not_left_to_the_auditor() {
    for (later, is_back) in [(0, false), (0, true), (3, false), (3, true)] {
        for dies_at in 0..40 {
            let mut sim = Sim::with(3, 3, 2, 0);
            sim.trickle(5, 10 * MS);
            sim.script(|_, bookie, request| match (bookie, request.tag()) {
                (2, Tag::Add(9)) => {
                    Fate::Failed { error: BookieError::Timeout, fails: MS, arrives: Some(MS) }
                }
                (2, _) => Fate::REFUSED,
                _ => Fate::PROMPT,
            });
            sim.burst(5);
            sim.run_for(2 * SECOND);
            sim.trickle(later, 10 * MS);
            assert_eq!(sim.first_entries().len(), 1 + usize::from(later > 0));
            if is_back {
                sim.afflict(&[], Fate::REFUSED);
                while !sim.bookies[2].has_synced(5) {
                    sim.run_for(MS);
                }
                sim.run_for(dies_at * MS / 4);
            }
            sim.crash(WRITER);
            let end = sim.settle();
            sim.audit(end);
        }
    }
}

/// Makes bookie 2 overloaded: it stores only the entries that `takes` picks, and never answers.
fn overload(sim: &mut Sim, takes: impl Fn(i64) -> bool + 'static) {
    sim.weather = Box::new(move |message| match message.to {
        Some((2, request)) => {
            let arrives = matches!(request.tag(), Tag::Add(it) if takes(it)).then_some(MS);
            Fate::Failed { error: BookieError::Timeout, fails: 10 * SECOND, arrives }
        }
        _ => Fate::PROMPT,
    });
}

#[test]
fn a_close_shows_whatever_an_overloaded_bookie_has_refused() {
    for (ensemble, burst, most_fragments) in
        [(3, 7, 5), (4, 7, 4), (3, 256, 129), (3, 257, 1), (3, 5000, 1), (4, 5000, 1)]
    {
        for refused in 0..7 {
            let mut sim = Sim::with(ensemble, 3, 2, 0);
            overload(&mut sim, move |entry| entry % 7 != refused);
            sim.burst(burst);
            // Long enough for an idle writer to send its last entry to bookies that have none.
            sim.run_for(2 * SECOND);
            let missing = sim.close_and_audit();
            assert!(missing > 0 || ensemble > 3, "the bookie has refused an entry");
            assert!(sim.first_entries().len() <= most_fragments, "{:?}", sim.first_entries());
        }
    }
}

#[test]
fn a_healthy_burst_gets_every_copy_and_no_edge() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.burst(1000);
    assert_eq!((sim.audit(999), sim.close_and_audit(), sim.first_entries()), (0, 0, vec![0]));
}

#[test]
fn replacing_an_overloaded_bookie_under_load_takes_few_edges() {
    for ensemble in [3, 5] {
        let mut sim = Sim::with(ensemble, 3, 2, 1);
        // The bookies answer at different speeds, and all more slowly than ZooKeeper.
        sim.weather = Box::new(|message| match message.to {
            Some((2, request)) => {
                let arrives = matches!(request.tag(), Tag::Add(it) if it % 9 > 0).then_some(MS);
                Fate::Failed { error: BookieError::Timeout, fails: 100 * MS, arrives }
            }
            Some((bookie, _)) => Fate::Served(MS, (10 + 10 * bookie as u32) * MS),
            None => Fate::PROMPT,
        });
        for _ in 0..200 {
            sim.trickle(19, Duration::ZERO);
            sim.trickle(1, MS);
        }
        assert!(sim.close_and_audit() > 0);
        assert_eq!(sim.store.metadata.last_fragment().ensemble[2], bookie_id(ensemble));
        assert!(sim.first_entries().len() <= 3, "{:?}", sim.first_entries());
    }
}

#[test]
fn recovery_shows_whatever_an_overloaded_bookie_has_refused() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.trickle(5, 10 * MS);
    overload(&mut sim, |entry| entry % 7 > 0);
    sim.burst(50);
    sim.crash(WRITER);
    sim.recover();
    sim.run_for(5 * SECOND);
    assert_eq!((sim.store.metadata.end(), sim.audit(54)), (Some(54), 7));
}

#[test]
fn a_writer_that_dies_as_a_silent_bookie_stores_its_last_entry_hides_no_hole() {
    let outage = |from, length, is_silent, takes| Outage {
        server: Some(2),
        from,
        length,
        is_silent,
        arrives_for: length,
        takes,
        answers: false,
    };
    let outages = vec![outage(1841, 40, false, 100), outage(1481, 440, true, 0)];
    let ending = Some((1911, Ending::Crash));
    run(
        Quorum::new(3, 3, 2).unwrap(),
        &Plan { spares: 0, room: 500, outages, bursts: Vec::new(), ending },
    );
}

/// Sets the fates of adds to bookies 0 and 1 and of all reads, and the delay of the metadata store.
fn two_laggards(sim: &mut Sim, fates: [fn(i64) -> Fate; 2], reads: Fate, store: Duration) {
    sim.weather = Box::new(move |message| match message.to.map(|(to, it)| (to, it.tag())) {
        Some((bookie @ 0..2, Tag::Add(entry))) => fates[bookie](entry),
        Some((_, Tag::Read(0..) | Tag::Batch(_))) => reads.clone(),
        Some(_) => Fate::PROMPT,
        None => Fate::Served(store, MS),
    });
}

#[test]
fn no_late_edge_lands_among_the_entries_that_are_being_mended() {
    let [up, down]: [fn(i64) -> Fate; 2] = [|_| Fate::PROMPT, |_| Fate::REFUSED];
    let mut sim = Sim::with(3, 3, 1, 0);
    two_laggards(&mut sim, [down, down], Fate::PROMPT, MS);
    sim.trickle(300, 10 * MS);
    // Bookie 1 ends its gap and fails again, all during one slow reading of the metadata.
    two_laggards(&mut sim, [down, down], Fate::PROMPT, 8 * SECOND);
    sim.with_writer(|writer, world| writer.lost_time(world));
    sim.run_for(MS);
    sim.trickle(1, 10 * MS);
    two_laggards(
        &mut sim,
        [down, |it| if it > 300 { Fate::REFUSED } else { Fate::PROMPT }],
        Fate::REFUSED,
        MS,
    );
    sim.run_for(6 * SECOND);
    assert!(sim.bookies[1].has_synced(300));
    sim.trickle(500, 10 * MS);
    // Both bookies come back, and mending begins while the edges for bookie 1 are being stored.
    two_laggards(&mut sim, [up, down], Fate::REFUSED, MS);
    sim.run_for(6 * SECOND);
    two_laggards(&mut sim, [up, up], Fate::REFUSED, 12 * SECOND);
    sim.run_for(6 * SECOND);
    two_laggards(
        &mut sim,
        [|it| if it == 200 { Fate::IGNORED } else { Fate::PROMPT }, up],
        Fate::PROMPT,
        MS,
    );
    sim.run_for(15 * SECOND);
    assert!(sim.bookies[0].has_synced(201));
    sim.crash(WRITER);
    let end = sim.settle();
    sim.audit(end);
}

#[test]
fn a_bookie_that_keeps_failing_is_still_mended_when_the_metadata_is_full() {
    let mut sim = Sim::with(3, 3, 2, 0);
    let padding = vec![0; MAX_METADATA_BYTES - 200].into();
    std::sync::Arc::make_mut(&mut sim.store.metadata).custom.insert("padding".into(), padding);
    sim.store.version.number += 1;
    for _ in 0..10 {
        sim.afflict(&[0], Fate::REFUSED);
        sim.trickle(20, 100 * MS);
        sim.afflict(&[], Fate::REFUSED);
        sim.trickle(50, 100 * MS);
    }
    assert_eq!(sim.close_and_audit(), 0);
    assert!(sim.store.metadata.encode().len() <= MAX_METADATA_BYTES);
}

#[test]
fn recovery_waits_for_a_bookie_that_is_still_storing_what_it_lacks() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.afflict(&[2], Fate::IGNORED);
    sim.burst(50);
    sim.crash(WRITER);
    sim.script(|_, bookie, request| match (bookie, request.tag()) {
        (2, Tag::Add(entry)) => Fate::Served(5 * MS * entry as u32, MS),
        _ => Fate::PROMPT,
    });
    sim.recover();
    while !sim.store.metadata.is_closed() {
        sim.run_for(MS);
    }
    assert_eq!(sim.audit(49), 0);
}

#[test]
fn recovery_restores_what_a_slow_bookie_of_a_dead_writer_lacks() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.trickle(5, 10 * MS);
    sim.afflict(&[2], Fate::IGNORED);
    sim.trickle(50, 10 * MS);
    sim.crash(WRITER);
    assert_eq!((sim.settle(), sim.audit(54)), (54, 0));
}

/// Java's writer confirms entries however far a bookie lags.
#[test]
fn recovery_does_not_cover_up_the_lag_that_another_writer_has_left() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.crash(WRITER);
    let seal = sim.store.metadata.seal();
    for number in 0..20 {
        let entry = seal.entry(number, number - 1, 0, "".into());
        for bookie in &mut sim.bookies[..if number < 5 { 3 } else { 2 }] {
            let add = Request::Add { key: seal.key, entry: entry.clone(), kind: AddKind::Synced };
            assert!(bookie.serve(add).is_ok());
        }
    }
    assert_eq!(sim.recover_promptly().unwrap(), 19);
    assert_eq!((sim.audit(19), sim.first_entries()), (14, vec![0, 19]));
}

/// BookKeeper #207.
#[test]
fn a_ledger_that_names_a_bookie_twice_is_recovered_whole() {
    for (ack, spares, down) in [(3, 0, &[][..]), (2, 0, &[]), (3, 2, &[0])] {
        let mut sim = Sim::with(3, 3, ack, spares);
        sim.burst(10);
        sim.crash(WRITER);
        std::sync::Arc::make_mut(&mut sim.store.metadata).fragments[0].ensemble[1] = bookie_id(0);
        sim.afflict(down, Fate::REFUSED);
        assert_eq!((sim.recover_promptly().unwrap(), sim.audit(9)), (9, 0));
        let reader = sim.read(Until::Closed);
        sim.run_for(SECOND);
        assert_eq!(sim.clients[reader].read.len(), 10);
    }
}

/// A server that is down or overloaded for a while.
#[derive(Clone, Debug)]
struct Outage {
    /// A bookie, or `None` for the metadata store.
    server: Option<usize>,
    from: u32,
    length: u32,
    is_silent: bool,
    /// Only what is sent in its first milliseconds can arrive.
    arrives_for: u32,
    /// How many in a hundred of those requests it carries out, at random.
    takes: u32,
    /// Whether it answers the requests that it carries out.
    answers: bool,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Close,
    /// The writer dies, and the ledger is recovered after all outages.
    Crash,
    /// Another client recovers the ledger at once, while the writer goes on.
    Takeover,
}

/// What happens to a writer that appends an entry every 40 ms for 4 s. Times are in milliseconds.
#[derive(Clone, Debug)]
struct Plan {
    spares: usize,
    /// The writer's `max_pending_bytes`.
    room: usize,
    outages: Vec<Outage>,
    /// When the writer appends many more entries at once, and how many.
    bursts: Vec<(u32, usize)>,
    ending: Option<(u32, Ending)>,
}

prop_compose! {
    fn outage()(
        server in option::weighted(0.8, 0..5usize),
        from in 0..3000u32,
        length in prop_oneof![1..100u32, 1..4000u32],
        is_silent: bool,
        arrives_for in prop_oneof![1 => 0..100u32, 2 => Just(4000)],
        takes in prop_oneof![1 => Just(100), 3 => 50..95u32],
        answers in prop::bool::weighted(0.25),
    ) -> Outage {
        Outage { server, from, length, is_silent, arrives_for, takes, answers }
    }
}

prop_compose! {
    fn plan()(
        spares in 0..3usize,
        room in prop_oneof![Just(500), Just(1 << 20)],
        outages in vec(outage(), 1..6),
        bursts in vec((0..4000u32, prop_oneof![2..30usize, 250..450usize]), 0..3),
        ending in option::weighted(0.8, (
            0..5000u32,
            prop_oneof![Just(Ending::Close), Just(Ending::Crash), Just(Ending::Takeover)],
        )),
        is_aimed in prop::bool::weighted(0.7),
    ) -> Plan {
        // Most of the trouble comes from bursts and endings that fall into an outage.
        let Outage { from, length, .. } = outages[0];
        let aim = |at| if is_aimed { from + at % length } else { at };
        let bursts = bursts.into_iter().map(|(at, entries)| (aim(at), entries)).collect();
        let ending = ending.map(|(at, ending)| (aim(at), ending));
        Plan { spares, room, outages, bursts, ending }
    }
}

fn run(quorum: Quorum, plan: &Plan) {
    let settings = Settings { max_pending_bytes: plan.room, ..Settings::default() };
    let mut sim = Sim::new(quorum, plan.spares, Durability::Synced, settings);
    let (outages, mut rng) = (plan.outages.clone(), fastrand::Rng::with_seed(1));
    sim.weather = Box::new(move |message| {
        let server = message.to.map(|(bookie, _)| bookie);
        let hits = |it: &&Outage| {
            it.server == server && (it.from * MS..(it.from + it.length) * MS).contains(&message.at)
        };
        let latency = (1 + 7 * server.unwrap_or(0) as u32) * MS;
        let Some(outage) = outages.iter().find(hits) else { return Fate::Served(latency, latency) };
        let arrives =
            message.at < (outage.from + outage.arrives_for) * MS && rng.u32(..100) < outage.takes;
        if arrives && outage.answers {
            return Fate::Served(latency, latency);
        }
        let fails = if outage.is_silent { 10 * SECOND } else { 2 * latency };
        Fate::Failed { error: BookieError::Timeout, fails, arrives: arrives.then_some(latency) }
    });
    for &(at, entries) in &plan.bursts {
        sim.after(at * MS, move |sim| (0..entries).for_each(|_| sim.append(None, 10)));
    }
    if let Some((at, ending)) = plan.ending {
        sim.after(at * MS, move |sim| match ending {
            Ending::Close => sim.close(),
            Ending::Crash => sim.crash(WRITER),
            Ending::Takeover => _ = sim.recover(),
        });
    }
    for _ in 0..20 {
        sim.trickle(5, 40 * MS);
        // The writer could die now, and no recovery would look before the last fragment.
        sim.audit(sim.store.metadata.confirmed());
    }
    sim.run_for(60 * SECOND);
    let is_writing = plan.ending.is_none() && sim.acknowledged.len() == sim.payloads.len();
    if is_writing && plan.spares == 0 {
        assert_eq!(sim.audit(sim.confirmed), 0, "the bookies are back, so every gap is filled");
    }
    let end = sim.settle();
    sim.audit(end);
}

proptest! {
    #![proptest_config(curator_test::proptest_config(60))]

    #[test]
    fn no_outage_or_crash_leaves_a_hidden_hole(plan in plan()) {
        for (ensemble, write, ack) in [(2, 2, 1), (3, 3, 2), (4, 3, 2), (4, 4, 2), (5, 3, 1)] {
            let quorum = Quorum::new(ensemble, write, ack).unwrap();
            let outcome = std::panic::catch_unwind(|| run(quorum, &plan));
            prop_assert!(outcome.is_ok(), "failed on {quorum}");
        }
    }
}
