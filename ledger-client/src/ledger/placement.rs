//! Which bookies a ledger is put on. This is the client's own choice, invisible to other clients.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::bookie::Registry;
use crate::{Bookie, BookieId, Quorum};

/// Chooses bookies for a new ensemble, or for the gap that a failed bookie leaves in one.
///
/// The client first offers only bookies without recent trouble, and asks again with more if the
/// policy declines. A policy must not block.
#[doc(alias = "EnsemblePlacementPolicy")]
pub trait PlacementPolicy: fmt::Debug + Send + Sync + 'static {
    /// Returns `ensemble` with every `None` replaced by a different one of the `candidates`, or
    /// declines. Any other answer counts as declining.
    ///
    /// The candidates are writable, not yet in the ensemble, and at least as many as the gaps.
    /// An entry goes to `quorum.write_quorum()` neighbouring positions, wrapping around.
    fn place(
        &self,
        quorum: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>>;
}

/// Takes any bookies, each as likely as the next. This is the default where no racks are known.
#[derive(Clone, Copy, Debug, Default)]
pub struct RandomPlacement;

impl PlacementPolicy for RandomPlacement {
    fn place(
        &self,
        _: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>> {
        let mut free = shuffled(candidates);
        ensemble.iter().map(|member| member.clone().or_else(|| free.pop().cloned())).collect()
    }
}

fn shuffled(candidates: &[Bookie]) -> Vec<&BookieId> {
    let mut ids: Vec<_> = candidates.iter().map(|bookie| &bookie.id).collect();
    fastrand::shuffle(&mut ids);
    ids
}

/// Spreads the copies of each entry over as many racks as it can.
///
/// ```
/// use ledger_client::RackAwarePlacement;
///
/// // Bookies are named like `bk-3.eu-west-1a.example.com:3181`.
/// let policy = RackAwarePlacement::new(|bookie| {
///     bookie.as_str().split('.').nth(1).unwrap_or("unknown").to_owned()
/// });
/// ```
#[doc(alias = "RackawareEnsemblePlacementPolicy")]
pub struct RackAwarePlacement {
    rack_of: Box<dyn Fn(&BookieId) -> String + Send + Sync>,
    min_racks: usize,
}

impl RackAwarePlacement {
    /// Filling the positions greedily can leave only bad choices for the last ones, so the best of
    /// several attempts is kept.
    const ATTEMPTS: usize = 64;

    /// Learns racks from `rack_of`, which must not block.
    pub fn new(rack_of: impl Fn(&BookieId) -> String + Send + Sync + 'static) -> Self {
        Self { rack_of: Box::new(rack_of), min_racks: 1 }
    }

    /// Refuses an ensemble in which some entry would lie on fewer racks than this, or than the
    /// write quorum if that is lower. By default one rack will do when there is no other.
    #[must_use]
    pub fn require_racks(mut self, racks: usize) -> Self {
        self.min_racks = racks;
        self
    }
}

type Racks<'a> = HashMap<&'a BookieId, String>;

/// The number of racks in each write set, counting the positions that are filled.
fn spread(quorum: Quorum, ensemble: &[Option<&BookieId>], racks: &Racks<'_>) -> Vec<usize> {
    let racks_of = |entry| {
        let members = quorum.write_set(entry).filter_map(|position| ensemble[position]);
        let mut seen: Vec<_> = members.map(|bookie| &racks[bookie]).collect();
        seen.sort_unstable();
        seen.dedup();
        seen.len()
    };
    (0..ensemble.len() as i64).map(racks_of).collect()
}

impl PlacementPolicy for RackAwarePlacement {
    fn place(
        &self,
        quorum: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>> {
        let all = ensemble.iter().flatten().chain(candidates.iter().map(|bookie| &bookie.id));
        let racks: Racks<'_> = all.map(|bookie| (bookie, (self.rack_of)(bookie))).collect();
        let attempt = || {
            let mut free = shuffled(candidates);
            let mut chosen: Vec<_> = ensemble.iter().map(Option::as_ref).collect();
            for gap in (0..ensemble.len()).filter(|&position| ensemble[position].is_none()) {
                // Bookies of one rack score alike, so each rack is scored once.
                let mut scores = HashMap::new();
                let best = (0..free.len()).max_by_key(|&index| {
                    *scores.entry(&racks[free[index]]).or_insert_with(|| {
                        chosen[gap] = Some(free[index]);
                        spread(quorum, &chosen, &racks).iter().sum::<usize>()
                    })
                })?;
                chosen[gap] = Some(free.swap_remove(best));
            }
            let spread = spread(quorum, &chosen, &racks);
            Some(((*spread.iter().min()?, spread.iter().sum::<usize>()), chosen))
        };
        let mut best = attempt()?;
        for _ in 1..Self::ATTEMPTS {
            if best.0.0 == quorum.write_quorum() {
                break;
            }
            best = std::cmp::max_by_key(attempt()?, best, |(score, _)| *score);
        }
        let ((fewest, _), chosen) = best;
        (fewest >= self.min_racks.min(quorum.write_quorum()))
            .then(|| chosen.into_iter().flatten().cloned().collect())
    }
}

impl fmt::Debug for RackAwarePlacement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RackAwarePlacement")
            .field("min_racks", &self.min_racks)
            .finish_non_exhaustive()
    }
}

/// The default: by Pulsar's rack map while the cluster has one, and otherwise at random.
pub(super) struct ByRackMap(pub(super) Arc<Registry>);

impl PlacementPolicy for ByRackMap {
    fn place(
        &self,
        quorum: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>> {
        let view = self.0.view();
        if view.racks.is_empty() {
            return RandomPlacement.place(quorum, ensemble, candidates);
        }
        // The bookies that the map leaves out count as one rack.
        let rack_of = move |id: &BookieId| {
            let stopped = Bookie::new(id.clone());
            view.racks.of(view.running.get(id).unwrap_or(&stopped)).unwrap_or_default()
        };
        RackAwarePlacement::new(rack_of).place(quorum, ensemble, candidates)
    }
}

impl fmt::Debug for ByRackMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByRackMap").finish_non_exhaustive()
    }
}

/// Asks `policy` once and checks its answer, so that a faulty policy cannot cause an endless search
/// or put one bookie into an ensemble twice.
pub(crate) fn consult(
    policy: &dyn PlacementPolicy,
    quorum: Quorum,
    ensemble: &[Option<BookieId>],
    candidates: &[Bookie],
) -> Option<Vec<BookieId>> {
    if candidates.len() < ensemble.iter().filter(|member| member.is_none()).count() {
        return None;
    }
    let chosen = policy.place(quorum, ensemble, candidates)?;
    let fits = |(position, bookie): (usize, &BookieId)| match &ensemble[position] {
        Some(member) => member == bookie,
        None => {
            !chosen[..position].contains(bookie)
                && candidates.iter().any(|candidate| candidate.id == *bookie)
        }
    };
    if chosen.len() == ensemble.len() && chosen.iter().enumerate().all(fits) {
        return Some(chosen);
    }
    tracing::warn!(?policy, ?chosen, "the placement policy chose bookies that it was not offered");
    None
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Bookies are named by their rack's letter and a number.
    fn bookies(names: &str) -> Vec<Bookie> {
        let bookie = |name: &str| Bookie::new(name.parse().unwrap());
        names.split(' ').map(bookie).collect()
    }

    fn by_letter() -> RackAwarePlacement {
        RackAwarePlacement::new(|bookie| bookie.as_str()[..1].to_owned())
    }

    fn racks(ensemble: &[BookieId]) -> Vec<u8> {
        ensemble.iter().map(|bookie| bookie.as_str().as_bytes()[0]).collect()
    }

    #[test]
    fn random_placement_uses_every_bookie() {
        fastrand::seed(1);
        let all = bookies("a1 a2 a3 a4 a5");
        let place = |_| consult(&RandomPlacement, Quorum::default(), &[None, None, None], &all);
        let used: HashSet<_> = (0..50).flat_map(|round| place(round).unwrap()).collect();
        assert_eq!(used.len(), 5);
    }

    #[test]
    fn neighbours_are_on_different_racks_whenever_that_is_possible() {
        fastrand::seed(2);
        for (names, size) in
            [("a1 a2 b1 c1", 4), ("a1 a2 a3 a4 a5 b1 c1", 3), ("a1 a2 a3 b1 b2", 4)]
        {
            for _ in 0..50 {
                let quorum = Quorum::new(size, 2, 2).unwrap();
                let racks = racks(
                    &consult(&by_letter(), quorum, &vec![None; size], &bookies(names)).unwrap(),
                );
                assert!(
                    (0..size).all(|at| racks[at] != racks[(at + 1) % size]),
                    "{names}: {racks:?}"
                );
            }
        }
    }

    #[test]
    fn a_spare_comes_from_the_rack_that_the_ensemble_lacks() {
        let ensemble = [Some("a1".parse().unwrap()), None, Some("c1".parse().unwrap())];
        let chosen = consult(&by_letter(), Quorum::default(), &ensemble, &bookies("a2 a3 b2 c2"));
        assert_eq!(racks(&chosen.unwrap()), b"abc");
    }

    #[test]
    fn one_rack_will_do_unless_more_are_required() {
        let (gaps, all) = ([None, None, None], bookies("a1 a2 a3"));
        assert!(consult(&by_letter(), Quorum::default(), &gaps, &all).is_some());
        assert!(consult(&by_letter().require_racks(2), Quorum::default(), &gaps, &all).is_none());
    }

    /// BookKeeper #4324.
    #[test]
    fn a_policy_that_keeps_drawing_the_same_bookie_is_not_asked_for_ever() {
        #[derive(Debug)]
        struct Heaviest;
        impl PlacementPolicy for Heaviest {
            fn place(
                &self,
                _: Quorum,
                gaps: &[Option<BookieId>],
                all: &[Bookie],
            ) -> Option<Vec<BookieId>> {
                Some(vec![all[0].id.clone(); gaps.len()])
            }
        }
        assert_eq!(
            consult(&Heaviest, Quorum::default(), &[None, None, None], &bookies("a b c")),
            None
        );
    }
}
