//! Scripted runs: bugs from the history of the Java client, and the writer's timers.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::{Fate, MS, Outlet, SECOND, Sim, WRITER, bookie_id};
use crate::bookie::{Reply, Request, Tag};
use crate::model::settings::Settings;
use crate::replication::{Durability, Event, LacQuery, Machine, Operation, Until};
use crate::{BookieError, EntryId, Error, LedgerState, Quorum};

impl Sim {
    pub(super) fn with(ensemble: usize, write: usize, ack: usize, spares: usize) -> Self {
        let quorum = Quorum::new(ensemble, write, ack).unwrap();
        // Without explicit records, the last entries stay for recovery to find.
        let settings = Settings { publish_delay: None, ..Settings::default() };
        Self::new(quorum, spares, Durability::Synced, settings)
    }

    /// Appends entries all at once, so that none carries a confirmation of another.
    pub(super) fn burst(&mut self, entries: usize) {
        (0..entries).for_each(|_| self.append(None, 10));
        self.run_for(100 * MS);
    }

    /// Decides by sender, bookie and request. The metadata store is prompt.
    pub(super) fn script(&mut self, fate: impl Fn(usize, usize, &Request) -> Fate + 'static) {
        self.weather = Box::new(move |message| {
            message.to.map_or(Fate::PROMPT, |(bookie, request)| fate(message.from, bookie, request))
        });
    }

    pub(super) fn afflict(&mut self, bookies: &'static [usize], fate: Fate) {
        self.script(
            move |_, bookie, _| if bookies.contains(&bookie) { fate.clone() } else { Fate::PROMPT },
        );
    }

    /// Recovers, allowing far less time than a request timeout.
    #[track_caller]
    pub(super) fn recover_promptly(&mut self) -> Result<i64, Error> {
        let recoverer = self.recover();
        self.run_for(SECOND);
        let outcome = self.clients[recoverer].outcome.clone().expect("recovery has ended");
        outcome.map(|closed| closed.metadata.end().unwrap())
    }

    pub(super) fn first_entries(&self) -> Vec<u64> {
        self.store.metadata.fragments.iter().map(|fragment| fragment.first_entry.0).collect()
    }

    /// How the last append or force ended, without the mark of doubt.
    pub(super) fn last_call(&self) -> Option<Result<i64, Error>> {
        Some(self.calls.last().unwrap().clone()?.map_err(|error| match error {
            Error::InDoubt { cause, .. } => *cause,
            other => other,
        }))
    }
}

/// BookKeeper #2614.
#[test]
fn a_recovery_read_fences_the_bookie_that_the_fence_missed() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.script(|from, bookie, request| match (from, bookie, request.tag()) {
        (WRITER, 0, _) | (_, 1, Tag::Read(-1)) | (_, 2, Tag::Read(0..)) => Fate::IGNORED,
        (WRITER, 1, _) => Fate::Served(2 * SECOND, MS),
        _ => Fate::PROMPT,
    });
    sim.burst(1);
    assert_eq!(sim.recover_promptly().unwrap(), -1);
    sim.run_for(2 * SECOND);
    assert!(matches!(sim.last_call(), Some(Err(Error::Fenced { .. }))));
    sim.settle();
}

/// BookKeeper #2615.
#[test]
fn recovery_of_an_empty_last_fragment_leaves_older_ones_alone() {
    let mut sim = Sim::with(2, 2, 2, 3);
    sim.burst(3);
    sim.afflict(&[0, 1], Fate::REFUSED);
    sim.append(None, 10);
    sim.script(|_, _, _| Fate::IGNORED);
    sim.run_for(100 * MS);
    sim.crash(WRITER);
    let before = sim.store.metadata.fragments.clone();
    assert_eq!(sim.first_entries(), [0, 3]);
    sim.afflict(&[0, 4], Fate::REFUSED);
    assert_eq!(sim.recover_promptly().unwrap(), 2);
    assert_eq!(sim.store.metadata.fragments, before);
    assert_eq!(sim.store.metadata.length(), Some(30));
    sim.settle();
}

/// BOOKKEEPER-355.
#[test]
fn a_failed_recovery_leaves_no_empty_newcomer_behind() {
    let mut sim = Sim::with(2, 2, 2, 1);
    sim.burst(3);
    sim.afflict(&[0, 2], Fate::REFUSED);
    sim.recover_promptly().unwrap_err();
    sim.script(|_, bookie, _| if bookie == 2 { Fate::PROMPT } else { Fate::Served(5 * MS, MS) });
    assert_eq!(sim.recover_promptly().unwrap(), 2);
    sim.settle();
}

/// BOOKKEEPER-581.
#[test]
fn recovery_reads_stay_on_the_original_ensemble() {
    let mut sim = Sim::with(2, 2, 2, 2);
    sim.burst(20);
    sim.settings.read_ahead_bytes = 1;
    sim.script(|_, bookie, request| match request.tag() {
        Tag::Add(_) if bookie < 2 => Fate::REFUSED,
        Tag::Read(_) if bookie >= 2 => panic!("a newcomer is read from"),
        _ => Fate::PROMPT,
    });
    assert_eq!(sim.recover_promptly().unwrap(), 19);
    assert!(!sim.store.metadata.last_fragment().ensemble.contains(&bookie_id(0)));
    sim.settle();
}

/// BOOKKEEPER-150.
#[test]
fn recovery_without_a_spare_fails_and_can_be_repeated() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(6);
    sim.afflict(&[1], Fate::REFUSED);
    assert!(matches!(sim.recover_promptly(), Err(Error::NotEnoughBookies(_))));
    assert_eq!(sim.store.metadata.state, LedgerState::InRecovery);
    assert_eq!(sim.settle(), 5);
}

/// BOOKKEEPER-584.
#[test]
fn late_errors_do_not_make_the_old_writer_overwrite_a_recovery() {
    let mut sim = Sim::with(3, 2, 2, 2);
    sim.burst(2);
    sim.script(
        |from, bookie, _| if (from, bookie) == (WRITER, 0) { Fate::IGNORED } else { Fate::PROMPT },
    );
    sim.burst(1);
    assert_eq!(sim.recover_promptly().unwrap(), 2);
    let recovered = sim.store.version;
    sim.run_for(20 * SECOND);
    sim.close();
    sim.run_for(SECOND);
    assert!(matches!(sim.last_call(), Some(Err(Error::Fenced { .. }))));
    assert!(matches!(sim.clients[WRITER].outcome, Some(Err(Error::Fenced { .. }))));
    assert_eq!(sim.store.version, recovered);
    sim.settle();
}

/// BOOKKEEPER-365 and BookKeeper #1067.
#[test]
fn recovery_does_not_wait_for_a_silent_bookie() {
    for silent_from in [-1, 0] {
        let mut sim = Sim::with(3, 3, 2, 0);
        sim.burst(5);
        sim.script(move |_, bookie, request| match (bookie, request.tag()) {
            (0, Tag::Read(entry)) if entry < silent_from => Fate::PROMPT,
            (0, _) => Fate::IGNORED,
            _ => Fate::PROMPT,
        });
        assert_eq!(sim.recover_promptly().unwrap(), 4);
        sim.settle();
    }
}

/// BOOKKEEPER-152.
#[test]
fn recovery_replaces_a_dead_bookie_when_all_copies_must_ack() {
    let mut sim = Sim::with(2, 2, 2, 1);
    sim.burst(4);
    sim.afflict(&[0], Fate::REFUSED);
    assert_eq!(sim.recover_promptly().unwrap(), 3);
    assert_eq!(sim.store.metadata.last_fragment().ensemble, [bookie_id(2), bookie_id(1)]);
    sim.settle();
}

/// BookKeeper commit f373cb5976.
#[test]
fn recovery_waits_and_fails_while_an_ack_quorum_is_unheard() {
    let mut sim = Sim::with(5, 3, 2, 2);
    sim.burst(4);
    sim.script(|_, bookie, _| match bookie {
        0 => Fate::REFUSED,
        2 => Fate::IGNORED,
        _ => Fate::PROMPT,
    });
    let recoverer = sim.recover();
    sim.run_for(9 * SECOND);
    assert!(sim.clients[recoverer].outcome.is_none());
    sim.run_for(2 * SECOND);
    let error = sim.clients[recoverer].outcome.clone().unwrap().unwrap_err();
    assert!(
        matches!(&error, Error::TooFewAnswers { failures, .. } if failures.len() == 2),
        "{error}"
    );
    assert_eq!(sim.settle(), 3);
}

#[test]
fn recovery_of_a_long_tail_takes_few_round_trips() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(5000);
    let recoverer = sim.recover();
    // A round trip is 2 ms of simulated time.
    sim.run_for(40 * MS);
    assert_eq!(sim.clients[recoverer].outcome.clone().unwrap().unwrap().metadata.end(), Some(4999));
}

/// BookKeeper #1390.
#[test]
fn a_bookie_that_fails_after_the_ack_is_replaced_in_a_new_fragment() {
    let mut sim = Sim::with(3, 3, 2, 1);
    sim.afflict(&[2], Fate::IGNORED);
    sim.burst(2);
    assert_eq!((sim.confirmed, sim.first_entries()), (1, vec![0]));
    sim.run_for(11 * SECOND);
    sim.burst(1);
    assert_eq!((sim.confirmed, sim.first_entries()), (2, vec![0, 2]));
    assert!(sim.bookies[3].has_synced(2));
    sim.settle();
}

/// BookKeeper #1086.
#[test]
fn what_a_slow_bookie_has_not_answered_holds_the_writer_back() {
    let quorum = Quorum::new(3, 3, 2).unwrap();
    let settings = Settings { max_pending_bytes: 10_000, ..Settings::default() };
    let mut sim = Sim::new(quorum, 0, Durability::Synced, settings);
    sim.afflict(&[2], Fate::Served(MS, 500 * MS));
    (0..25).for_each(|_| sim.append(None, 1000));
    sim.run_for(400 * MS);
    assert_eq!(sim.acknowledged.len(), 10);
    sim.run_for(700 * MS);
    assert_eq!((sim.acknowledged.len(), sim.first_entries()), (25, vec![0]));
    sim.settle();
}

/// BookKeeper #4789.
#[test]
fn a_batch_with_a_corrupt_entry_gives_its_start_and_never_hangs() {
    for (corrupt_index, bookies, is_readable) in
        [(0, &[0][..], true), (2, &[0], true), (0, &[0, 1], false)]
    {
        let mut sim = Sim::with(2, 2, 2, 0);
        sim.burst(200);
        sim.close();
        sim.run_for(SECOND);
        sim.afflict(bookies, Fate::Corrupted(MS, MS, corrupt_index));
        let reader = sim.read(Until::Closed);
        sim.run_for(5 * SECOND);
        assert_eq!(sim.clients[reader].outcome.as_ref().unwrap().is_ok(), is_readable);
        sim.settle();
    }
}

#[test]
fn a_bookie_that_hangs_up_on_batches_is_read_an_entry_at_a_time() {
    let mut sim = Sim::with(2, 2, 2, 0);
    sim.burst(200);
    let hang_up =
        Fate::Failed { error: BookieError::Disconnected("".into()), fails: MS, arrives: None };
    sim.script(
        move |_, _, request| {
            if let Tag::Batch(_) = request.tag() { hang_up.clone() } else { Fate::PROMPT }
        },
    );
    let reader = sim.read(Until::Entry(199));
    sim.run_for(SECOND);
    assert_eq!(sim.clients[reader].read.len(), 200);
}

#[test]
fn a_batch_takes_the_whole_run_that_a_bookie_holds() {
    for (ensemble, write, most) in [(3, 3, 160), (20, 16, 200)] {
        let mut sim = Sim::with(ensemble, write, 2, 0);
        sim.burst(1000);
        let requests = Rc::new(Cell::new(0));
        let counted = requests.clone();
        sim.script(move |_, _, _| {
            counted.update(|count| count + 1);
            Fate::PROMPT
        });
        let reader = sim.read(Until::Entry(999));
        sim.run_for(SECOND);
        assert_eq!(sim.clients[reader].read.len(), 1000);
        assert!(requests.get() <= most, "{} requests", requests.get());
    }
}

#[test]
fn short_runs_are_read_an_entry_at_a_time() {
    for (ensemble, write, entries) in [(3, 2, 1000), (5, 4, 1000), (3, 3, 15)] {
        let mut sim = Sim::with(ensemble, write, 2, 0);
        sim.burst(entries);
        sim.script(|_, _, request| {
            assert!(matches!(request, Request::Read { .. }));
            Fate::PROMPT
        });
        let reader = sim.read(Until::Entry(entries as i64 - 1));
        // A round trip is 2 ms of simulated time.
        sim.run_for(20 * MS);
        assert_eq!(sim.clients[reader].read.len(), entries);
    }
}

#[test]
fn large_entries_are_read_in_batches_from_all_bookies_however_short_their_runs() {
    let mut sim = Sim::with(4, 2, 2, 0);
    (0..200).for_each(|_| sim.append(None, 32 << 10));
    sim.run_for(100 * MS);
    let requests = Rc::new([const { Cell::new(0) }; 4]);
    let counted = requests.clone();
    sim.script(move |_, bookie, request| {
        // The first few are requested before their size is known.
        assert!(matches!(request.tag(), Tag::Batch(_) | Tag::Read(..4)));
        counted[bookie].update(|count| count + 1);
        Fate::PROMPT
    });
    let reader = sim.read(Until::Entry(199));
    sim.run_for(20 * MS);
    assert_eq!(sim.clients[reader].read.len(), 200);
    assert!(requests.iter().all(|count| count.get() >= 20), "{requests:?}");
}

#[test]
fn a_reader_turns_from_a_silent_bookie_long_before_the_timeout() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(200);
    sim.afflict(&[1], Fate::IGNORED);
    let reader = sim.read(Until::Entry(199));
    sim.run_for(SECOND);
    assert_eq!(sim.clients[reader].read.len(), 200);
}

#[test]
fn a_reader_asks_for_no_more_than_its_read_ahead() {
    let mut sim = Sim::with(2, 2, 2, 0);
    (0..500).for_each(|_| sim.append(None, 1000));
    sim.run_for(SECOND);
    sim.settings.read_ahead_bytes = 50_000;
    let furthest = Rc::new(Cell::new(0));
    let seen = furthest.clone();
    sim.script(move |_, _, request| {
        let (first, count) = match *request {
            Request::BatchRead { first, count, .. } => (first, count as i64),
            Request::Read { entry } => (entry, 1),
            _ => unreachable!(),
        };
        seen.set(seen.get().max(first + count));
        if (first..first + count).contains(&100) { Fate::IGNORED } else { Fate::PROMPT }
    });
    sim.read(Until::Entry(499));
    sim.run_for(SECOND);
    assert!((101..=150).contains(&furthest.get()), "{}", furthest.get());
}

#[test]
fn a_reader_stops_asking_when_entries_grow_beyond_its_read_ahead() {
    let mut sim = Sim::with(2, 2, 2, 0);
    (0..1200).for_each(|entry| sim.append(None, if entry < 600 { 1 } else { 5000 }));
    sim.run_for(SECOND);
    sim.settings.read_ahead_bytes = 50_000;
    let beyond = Rc::new(Cell::new(0));
    let counted = beyond.clone();
    sim.script(move |_, _, request| match *request {
        Request::BatchRead { first, count, .. } if first <= 600 && 600 < first + count as i64 => {
            Fate::IGNORED
        }
        Request::BatchRead { first: 601.., .. } => {
            counted.update(|count| count + 1);
            Fate::PROMPT
        }
        _ => Fate::PROMPT,
    });
    let reader = sim.read(Until::Entry(1199));
    sim.run_for(SECOND);
    // Each brings 10 kB. Five fill the read-ahead, and up to eight more have left by then.
    assert!((1..=13).contains(&beyond.get()), "{} batches", beyond.get());
    sim.afflict(&[], Fate::PROMPT);
    sim.run_for(11 * SECOND);
    assert!(sim.clients[reader].read.iter().map(|(entry, _)| *entry).eq(0..1200));
}

#[test]
fn a_busy_consumer_does_not_make_bookies_seem_slow() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(2);
    sim.afflict(&[0, 1], Fate::IGNORED);
    let reader = sim.read(Until::Entry(1));
    sim.script(|_, _, _| panic!("another replica is asked"));
    // Both replies have been waiting for a second, the later entry's first.
    sim.elapsed += SECOND;
    for entry in [1, 0] {
        let result = sim.bookies[entry].serve(Request::Read { entry: entry as i64 });
        let reply = Reply { bookie: bookie_id(entry), tag: Tag::Read(entry as i64), result };
        sim.tell(reader, Event::Reply(reply));
    }
    assert_eq!(sim.clients[reader].read.len(), 2);
}

#[test]
fn a_range_that_a_close_cuts_short_ends_with_an_error() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(3);
    let reader = sim.read(Until::Entry(5));
    sim.close();
    sim.run_for(SECOND);
    let outcome = &sim.clients[reader].outcome;
    assert!(matches!(outcome, Some(Err(Error::NoSuchEntry { entry: EntryId(3), .. }))));
    assert_eq!(sim.clients[reader].read.len(), 3);
}

/// BookKeeper #1195.
#[test]
fn the_last_add_confirmed_is_the_higher_of_both_bodies() {
    for (explicit, expected) in [(None, 2), (Some(1), 2), (Some(3), 3)] {
        let mut sim = Sim::with(1, 1, 1, 0);
        sim.burst(3);
        sim.burst(1);
        let metadata = sim.store.metadata.clone();
        let mut answer = sim.bookies[0].serve(Request::ReadLac).unwrap();
        answer.explicit_lac = explicit.map(|entry| metadata.seal().explicit_lac(entry));
        let world = &mut Outlet { sim: &mut sim, client: WRITER };
        let mut query = LacQuery::start(&metadata, metadata.seal(), world);
        let reply = Reply { bookie: bookie_id(0), tag: Tag::ReadLac, result: Ok(answer) };
        query.handle(Event::Reply(reply), world);
        assert_eq!(query.take_outcome().unwrap().unwrap(), (expected, 3));
    }
}

#[test]
fn an_idle_writer_publishes_the_last_entry_of_a_burst_after_1_ms() {
    let mut sim = Sim::new(Quorum::default(), 0, Durability::Synced, Settings::default());
    let published = |sim: &Sim| sim.bookies.iter().map(|bookie| bookie.confirmed()).max().unwrap();
    for last in [0, 50, 100] {
        sim.trickle(last as usize + 1 - sim.payloads.len(), Duration::ZERO);
        // They are acknowledged after 2 ms, and the news is 1 ms on its way.
        sim.run_for(3 * MS);
        assert!(published(&sim) < last);
        sim.run_for(MS);
        assert_eq!(published(&sim), last);
        sim.run_for(15 * MS);
    }
    sim.run_for(31 * SECOND);
    assert!(sim.agenda.is_empty(), "an idle writer needs no timer");
}

#[test]
fn a_busy_writer_lets_its_entries_carry_the_last_add_confirmed() {
    let mut sim = Sim::new(Quorum::default(), 0, Durability::Synced, Settings::default());
    sim.trickle(2, 7 * MS);
    let publications = Rc::new(Cell::new(0));
    let counter = publications.clone();
    sim.script(move |_, _, request| {
        counter.set(counter.get() + usize::from(matches!(request, Request::WriteLac { .. })));
        Fate::PROMPT
    });
    (0..100).for_each(|round| sim.trickle(1, (5 + round % 3) * MS));
    assert_eq!(publications.get(), 0);
    sim.run_for(20 * MS);
    assert_eq!(publications.get(), 2, "the last entry is published to its two bookies");
}

#[test]
fn a_lost_publication_is_repeated() {
    let mut sim = Sim::new(Quorum::default(), 0, Durability::Synced, Settings::default());
    sim.append(None, 10);
    sim.afflict(&[0, 1], Fate::REFUSED);
    sim.run_for(100 * MS);
    sim.afflict(&[], Fate::REFUSED);
    sim.run_for(SECOND);
    assert_eq!(sim.bookies[0].confirmed(), 0);
}

#[test]
fn without_a_spare_the_writer_waits_for_the_bookie_until_the_deadline() {
    let mut sim = Sim::with(2, 2, 2, 0);
    sim.afflict(&[0], Fate::REFUSED);
    sim.burst(3);
    sim.run_for(20 * SECOND);
    sim.afflict(&[], Fate::REFUSED);
    sim.run_for(3 * SECOND);
    assert_eq!(sim.confirmed, 2);

    sim.afflict(&[0], Fate::REFUSED);
    sim.burst(1);
    sim.run_for(30 * SECOND);
    assert!(matches!(sim.last_call(), Some(Err(Error::NotEnoughBookies(_)))));
    sim.burst(1);
    assert!(matches!(sim.last_call(), Some(Err(Error::WriterStopped { .. }))));
    sim.close();
    sim.run_for(SECOND);
    assert_eq!(sim.settle(), 2);
}

#[test]
fn without_a_spare_the_writer_goes_on_while_an_ack_quorum_is_left() {
    let mut sim = Sim::with(3, 3, 2, 0);
    sim.afflict(&[0], Fate::REFUSED);
    for _ in 0..100 {
        sim.burst(1);
        sim.run_for(SECOND);
    }
    assert_eq!((sim.confirmed, sim.first_entries()), (99, vec![0, 2]));
    sim.settle();
}

#[test]
fn without_a_spare_a_silent_bookie_stalls_the_writer_only_once() {
    let settings = Settings { max_pending_bytes: 10_000, ..Settings::default() };
    let mut sim = Sim::new(Quorum::new(3, 3, 2).unwrap(), 0, Durability::Synced, settings);
    sim.afflict(&[2], Fate::IGNORED);
    sim.burst(1);
    sim.run_for(11 * SECOND);
    for _ in 0..30 {
        (0..20).for_each(|_| sim.append(None, 1000));
        sim.run_for(SECOND);
        assert_eq!(sim.acknowledged.len(), sim.payloads.len());
    }
    sim.afflict(&[], Fate::IGNORED);
    sim.run_for(13 * SECOND);
    (0..2).for_each(|_| sim.burst(2));
    assert!(sim.bookies[2].has_synced(sim.confirmed), "the bookie is used once it is back");
    sim.settle();
}

#[test]
fn dead_spares_are_tried_in_rounds_with_a_pause_between() {
    let mut sim = Sim::with(2, 2, 2, 3);
    sim.afflict(&[0, 2, 3, 4], Fate::REFUSED);
    sim.append(None, 10);
    sim.run_for(10 * SECOND);
    // Three spares in each round, and a pause that grows to over a second.
    assert!(sim.store.version.number <= 60, "{} ensemble changes", sim.store.version.number);
    sim.afflict(&[0, 2, 4], Fate::REFUSED);
    sim.run_for(3 * SECOND);
    assert_eq!(sim.confirmed, 0);
    sim.settle();
}

#[test]
fn a_gap_ends_at_the_deadline_and_can_still_be_filled() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.append(Some(0), 10);
    sim.append(Some(2), 10);
    sim.run_for(29 * SECOND);
    assert!(sim.last_call().is_none());
    sim.run_for(SECOND);
    assert!(matches!(sim.last_call(), Some(Err(Error::MissingEntry { entry: EntryId(1), .. }))));
    let error = sim.last_call().unwrap().unwrap_err();
    sim.with_writer(|writer, _| writer.seen(&error));
    sim.append(Some(2), 10);
    sim.append(Some(1), 10);
    sim.run_for(SECOND);
    assert_eq!(sim.settle(), 2);
}

#[test]
fn a_force_fails_if_a_bookie_has_restarted_since_the_ack() {
    let mut sim = Sim::new(Quorum::default(), 1, Durability::Deferred, Settings::default());
    sim.burst(3);
    sim.force();
    sim.run_for(SECOND);
    sim.restart(0);
    sim.burst(3);
    assert_eq!((sim.acknowledged.len(), sim.confirmed), (6, 2));
    sim.restart(0);
    sim.force();
    sim.run_for(SECOND);
    assert!(matches!(sim.last_call(), Some(Err(Error::Bookie { .. }))));
    sim.settle();
}

#[test]
fn a_force_does_not_overtake_the_add_to_a_slow_bookie() {
    let quorum = Quorum::new(3, 3, 2).unwrap();
    let mut sim = Sim::new(quorum, 0, Durability::Deferred, Settings::default());
    sim.weather = Box::new(|message| match message.to {
        Some((2, crate::bookie::Request::Add { .. })) => Fate::Served(50 * MS, MS),
        _ => Fate::PROMPT,
    });
    sim.append(None, 10);
    sim.force();
    sim.run_for(SECOND);
    assert_eq!(sim.confirmed, 0);
    assert!(sim.bookies.iter().all(|bookie| bookie.has_synced(0)));
}

#[test]
fn bookies_that_forget_their_fences_in_a_restart_get_nothing_acknowledged() {
    let mut sim = Sim::with(3, 2, 2, 0);
    sim.burst(2);
    sim.restart(0);
    sim.burst(2);
    assert_eq!(sim.recover_promptly().unwrap(), 3);
    (0..3).for_each(|bookie| sim.restart(bookie));
    sim.burst(1);
    assert!(matches!(sim.last_call(), Some(Err(Error::Fenced { .. }))));
    assert_eq!(sim.settle(), 3);
}
