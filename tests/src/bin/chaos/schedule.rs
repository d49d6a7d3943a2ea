//! The schedule of faults that follows from a seed.
//!
//! A *lane* is a sequence of faults with a calm between them. The servers, the bookies and each
//! client have a lane, and all lanes run side by side. A lane goes through all its kinds of fault
//! in a random order before it repeats any, so none is left out for long. Faults that hit a lock's
//! holder take turns with those of the servers, because both act on the same links.

use std::iter;
use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServerFault {
    Kill,
    KillLeader,
    Restart,
    Pause,
    PauseLeader,
    PauseMajority,
    Isolate,
    IsolateLeader,
    SilenceSomeLinks,
    CutLinks,
    /// The link from a server's leader or master holds back its pings and commits.
    StallDown,
    /// The same link holds back the server's reports and requests.
    StallUp,
}

/// Described in [`holder_faults`](crate::holder_faults).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HolderFault {
    Trap,
    /// Its session is closed while it hears nothing, so only its lease can stop it.
    Evict,
    Strand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BookieFault {
    Kill,
    Restart,
    Pause,
    PauseTwo,
    Link(LinkFault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientFault {
    Kill,
    Pause,
    ExpireSession,
    Link(LinkFault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkFault {
    Cut,
    Refuse,
    Silence,
    SilenceReplies,
    Delay,
    LoseReplies,
}

pub(crate) const SERVERS: &[ServerFault] = {
    use ServerFault::*;
    &[
        Kill,
        KillLeader,
        Restart,
        Pause,
        PauseLeader,
        PauseMajority,
        Isolate,
        IsolateLeader,
        SilenceSomeLinks,
        CutLinks,
        StallDown,
        StallUp,
    ]
};

pub(crate) const HOLDERS: &[HolderFault] = {
    use HolderFault::*;
    &[Trap, Trap, Evict, Strand, Strand]
};

pub(crate) const BOOKIES: &[BookieFault] = {
    use {BookieFault::*, LinkFault::*};
    &[
        Kill,
        Restart,
        Pause,
        PauseTwo,
        Link(Cut),
        Link(Refuse),
        Link(Silence),
        Link(SilenceReplies),
        Link(Delay),
        Link(LoseReplies),
    ]
};

pub(crate) const CLIENTS: &[ClientFault] = {
    use {ClientFault::*, LinkFault::*};
    &[
        Kill,
        Pause,
        ExpireSession,
        Link(Cut),
        Link(Refuse),
        Link(Silence),
        Link(SilenceReplies),
        Link(Delay),
        Link(LoseReplies),
        Link(LoseReplies),
    ]
};

/// A calm, and then a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Step<F> {
    pub(crate) calm: Duration,
    pub(crate) fault: F,
    pub(crate) length: Duration,
    /// Seeds the choice of the target and other details.
    pub(crate) seed: u64,
}

impl<F> Step<F> {
    /// The same step with another type of fault.
    pub(crate) fn with<G>(&self, fault: G) -> Step<G> {
        Step { calm: self.calm, fault, length: self.length, seed: self.seed }
    }
}

/// The endless steps of lane `number`.
pub(crate) fn lane<F: Copy>(
    seed: u64,
    number: usize,
    kinds: &[F],
) -> impl Iterator<Item = Step<F>> {
    let mut root = Rng::with_seed(seed);
    let mut rng = iter::repeat_with(|| root.fork()).nth(number).expect("it is endless");
    let mut deck = Vec::new();
    iter::from_fn(move || {
        if deck.is_empty() {
            deck = kinds.to_vec();
            rng.shuffle(&mut deck);
        }
        // A long fault outlasts a session, and often `syncLimit`. A short one ends somewhat before
        // or after a lease would.
        let length = if rng.u8(..3) == 0 { rng.u64(6000..11_000) } else { rng.u64(200..4000) };
        Some(Step {
            calm: Duration::from_millis(rng.u64(1000..9000)),
            fault: deck.pop()?,
            length: Duration::from_millis(length),
            seed: rng.u64(..),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_and_the_lane_decide_the_steps_and_every_kind_has_its_turn() {
        let steps = |seed, number| lane(seed, number, SERVERS).take(SERVERS.len()).collect();
        let first: Vec<_> = steps(1, 0);
        assert_eq!(first, steps(1, 0));
        assert_ne!(first, steps(2, 0));
        assert_ne!(first, steps(1, 1));
        assert!(SERVERS.iter().all(|kind| first.iter().any(|step| step.fault == *kind)));
    }
}
