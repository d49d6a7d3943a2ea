//! What writers and readers ride out, and what they must not believe meanwhile.

use std::cell::Cell;
use std::rc::Rc;

use super::{Bookie, Fate, MS, SECOND, Sim, WRITER};
use crate::bookie::Tag;
use crate::model::settings::Settings;
use crate::replication::{Durability, Until};
use crate::{BookieError, Error, Quorum};

const CUT_OFF: Fate = Fate::Failed { error: BookieError::Timeout, fails: MS, arrives: None };

impl Sim {
    fn stock(quorum: Quorum, spares: usize) -> Self {
        Self::new(quorum, spares, Durability::Synced, Settings::default())
    }

    /// Makes the metadata store silent, and these bookies fail.
    fn cut_off_store(&mut self, bookies: &'static [usize], fate: Fate) {
        self.weather = Box::new(move |message| match message.to {
            None => Fate::IGNORED,
            Some((bookie, _)) if bookies.contains(&bookie) => fate.clone(),
            Some(_) => Fate::PROMPT,
        });
    }

    #[track_caller]
    fn assert_all_acknowledged(&self) {
        assert_eq!(self.acknowledged.len(), self.payloads.len());
    }
}

fn three_copies() -> Quorum {
    Quorum::new(3, 3, 2).unwrap()
}

#[test]
fn a_hung_replica_holds_a_full_writer_up_for_a_second_at_most() {
    for spares in [0, 1] {
        let settings = Settings { max_pending_bytes: 10_000, ..Settings::default() };
        let mut sim = Sim::new(three_copies(), spares, Durability::Synced, settings);
        sim.afflict(&[2], Fate::IGNORED);
        (0..100).for_each(|_| sim.append(None, 1000));
        sim.run_for(1100 * MS);
        sim.assert_all_acknowledged();
        sim.afflict(&[], Fate::IGNORED);
        sim.run_for(30 * SECOND);
        // A bookie that is replaced gets one try, which it has slept through.
        assert_eq!(sim.audit(99) > 0, spares > 0);
    }
}

#[test]
fn tails_keep_up_while_a_replica_hangs() {
    let mut sim = Sim::stock(three_copies(), 0);
    let tail = sim.read(Until::Closed);
    sim.afflict(&[2], Fate::IGNORED);
    sim.trickle(200, 5 * MS);
    assert!(sim.clients[tail].read.len() >= 190, "{}", sim.clients[tail].read.len());
}

#[test]
fn without_the_store_two_bookies_carry_on_whatever_befalls_the_third() {
    for (spares, down) in [(0, &[][..]), (0, &[0]), (1, &[0])] {
        let mut sim = Sim::stock(three_copies(), spares);
        sim.trickle(3, 10 * MS);
        sim.cut_off_store(down, CUT_OFF);
        sim.restart(0);
        sim.trickle(20, 5 * SECOND);
        sim.assert_all_acknowledged();
        sim.afflict(&[], CUT_OFF);
        sim.run_for(15 * SECOND);
        assert_eq!(sim.audit(22), 0);
        sim.settle();
    }
}

#[test]
fn a_writer_that_dies_before_it_could_store_an_edge_leaves_the_gap_to_recovery() {
    let mut sim = Sim::stock(three_copies(), 0);
    sim.trickle(3, 10 * MS);
    sim.cut_off_store(&[0], CUT_OFF);
    sim.trickle(50, 100 * MS);
    sim.cut_off_store(&[], CUT_OFF);
    sim.trickle(50, 100 * MS);
    sim.crash(WRITER);
    assert_eq!((sim.settle(), sim.audit(102)), (102, 0));
}

#[test]
fn a_writer_that_was_idle_needs_no_store() {
    for entries in [1, 2, 10] {
        let mut sim = Sim::stock(Quorum::default(), 0);
        sim.burst(entries);
        sim.run_for(100 * SECOND);
        sim.cut_off_store(&[], CUT_OFF);
        sim.trickle(5, 100 * SECOND);
        sim.assert_all_acknowledged();
    }
}

/// BookKeeper #4462.
#[test]
fn bookies_that_have_collected_the_ledger_get_nothing_acknowledged() {
    for (entries, idle) in [(0, 12), (1, 2), (10, 2), (10, 1000)] {
        for is_store_away in [false, true] {
            let mut sim = Sim::stock(Quorum::default(), 0);
            sim.burst(entries);
            sim.run_for(idle * SECOND);
            sim.recover_promptly().unwrap();
            // They forget the ledger and its fence, and keep their connections.
            sim.bookies.fill_with(Bookie::default);
            if is_store_away {
                sim.cut_off_store(&[], CUT_OFF);
            }
            sim.burst(3);
            sim.run_for(30 * SECOND);
            assert_eq!(sim.acknowledged.len(), entries);
            assert!(sim.last_call().unwrap().is_err());
        }
    }
}

#[test]
fn a_writer_that_was_paused_or_suspended_asks_the_store() {
    for is_suspended in [false, true] {
        let mut sim = Sim::stock(Quorum::default(), 0);
        sim.burst(3);
        let delay = if is_suspended { 500 * MS } else { 20 * SECOND };
        sim.script(move |from, _, _| Fate::Served(if from == WRITER { delay } else { MS }, MS));
        sim.append(None, 10);
        sim.recover();
        sim.run_for(100 * MS);
        sim.bookies.fill_with(Bookie::default);
        if is_suspended {
            sim.with_writer(|writer, world| writer.lost_time(world));
        }
        sim.run_for(21 * SECOND);
        assert!(matches!(sim.last_call(), Some(Err(Error::Fenced { .. }))));
    }
}

#[test]
fn deadlines_run_from_the_call() {
    let settings = Settings { max_pending_bytes: 1, ..Settings::default() };
    let mut sim = Sim::new(Quorum::default(), 0, Durability::Synced, settings);
    // Each entry takes 9 s, so the fourth is on its way when its time is up.
    sim.script(|_, _, _| Fate::Served(MS, 9 * SECOND));
    sim.burst(5);
    sim.run_for(30 * SECOND);
    let doubts =
        sim.calls.iter().map(|call| call.clone().unwrap().map_err(|it| it.may_have_written()));
    assert_eq!(doubts.collect::<Vec<_>>(), [Ok(0), Ok(1), Ok(2), Err(true), Err(false)]);
}

#[test]
fn a_close_ends_in_time_when_no_server_answers() {
    for pending in [0, 1] {
        let mut sim = Sim::stock(three_copies(), 1);
        sim.burst(3);
        sim.weather = Box::new(|_| Fate::IGNORED);
        (0..pending).for_each(|_| sim.append(None, 10));
        sim.close();
        sim.run_for(31 * SECOND);
        let error = sim.clients[WRITER].outcome.clone().unwrap().unwrap_err();
        assert!(matches!(error.reason(), Error::Timeout { .. }), "{error}");
        assert!(error.may_have_written(), "the end may have been stored");
    }
}

#[test]
fn a_tail_outlasts_an_outage_of_all_servers_and_a_read_does_not() {
    let mut sim = Sim::stock(Quorum::default(), 0);
    sim.burst(2000);
    sim.close();
    sim.run_for(SECOND);
    let (tail, read) = (sim.read(Until::Closed), sim.read(Until::Entry(1999)));
    sim.run_for(5 * MS);
    sim.cut_off_store(&[0, 1, 2], CUT_OFF);
    sim.run_for(600 * SECOND);
    assert!(sim.clients[tail].outcome.is_none());
    assert!(matches!(sim.clients[read].outcome, Some(Err(_))));
    sim.cut_off_store(&[], CUT_OFF);
    sim.run_for(3 * SECOND);
    assert_eq!(sim.clients[tail].read.len(), 2000);
}

#[test]
fn a_tail_ends_if_no_bookie_has_a_confirmed_entry() {
    let mut sim = Sim::stock(Quorum::default(), 0);
    sim.burst(3);
    sim.close();
    sim.run_for(SECOND);
    sim.bookies.fill_with(Bookie::default);
    let tail = sim.read(Until::Closed);
    sim.run_for(SECOND);
    assert!(matches!(sim.clients[tail].outcome, Some(Err(Error::Unreadable { .. }))));
}

#[test]
fn a_tail_of_an_empty_ledger_is_quiet_and_hears_of_the_first_entry_at_once() {
    let mut sim = Sim::stock(Quorum::default(), 0);
    let tail = sim.read(Until::Closed);
    sim.run_for(5 * SECOND);
    let polls = Rc::new(Cell::new(0));
    let counted = polls.clone();
    sim.script(move |_, _, request| {
        counted.update(|count| count + usize::from(matches!(request.tag(), Tag::Poll(_))));
        Fate::PROMPT
    });
    sim.run_for(5 * SECOND);
    assert!(polls.get() <= 15, "{} polls", polls.get());
    sim.append(None, 10);
    // The writer publishes after 20 ms, and these bookies hold no polls.
    sim.run_for(80 * MS);
    assert_eq!(sim.clients[tail].read.len(), 1);
}

#[test]
fn a_ledger_that_is_written_at_once_is_not_announced() {
    let mut sim = Sim::stock(Quorum::default(), 0);
    sim.trickle(10, SECOND);
    assert_eq!(sim.store.version.number, 0);
}
