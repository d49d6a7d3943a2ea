//! Ways to choose one instance.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::ServiceInstance;
use crate::ZPath;
use crate::cache::Entry;

/// How a provider chooses among the instances that are usable.
#[doc(alias = "ProviderStrategy")]
pub trait Strategy: Send + Sync + 'static {
    /// Returns one of `instances`. The slice is sorted by path, and is never empty.
    fn choose<'a>(&self, instances: &'a [Entry<ServiceInstance>]) -> &'a Entry<ServiceInstance>;
}

/// Chooses each instance in turn. It starts at a random position, so that short-lived clients do
/// not all call the first instance.
#[derive(Debug)]
pub struct RoundRobin(AtomicUsize);

impl Default for RoundRobin {
    fn default() -> Self {
        Self(fastrand::usize(..1 << 16).into())
    }
}

impl Strategy for RoundRobin {
    fn choose<'a>(&self, instances: &'a [Entry<ServiceInstance>]) -> &'a Entry<ServiceInstance> {
        &instances[self.0.fetch_add(1, Ordering::Relaxed) % instances.len()]
    }
}

/// Chooses an instance at random, with equal chances.
#[derive(Clone, Copy, Debug, Default)]
pub struct Random;

impl Strategy for Random {
    fn choose<'a>(&self, instances: &'a [Entry<ServiceInstance>]) -> &'a Entry<ServiceInstance> {
        &instances[fastrand::usize(..instances.len())]
    }
}

/// Keeps choosing the same instance for as long as it is usable, even if it is updated. Then the
/// strategy `S` chooses the next one.
#[derive(Debug)]
pub struct Sticky<S = Random> {
    next: S,
    /// The chosen instance's path, and its last index in the list, which saves a search.
    current: Mutex<Option<(ZPath, usize)>>,
}

impl<S> Sticky<S> {
    /// Sticks to what `next` chooses.
    pub fn new(next: S) -> Self {
        Self { next, current: Mutex::default() }
    }
}

impl<S: Strategy> Strategy for Sticky<S> {
    fn choose<'a>(&self, instances: &'a [Entry<ServiceInstance>]) -> &'a Entry<ServiceInstance> {
        let mut current = self.current.lock();
        let position = |path: &ZPath| instances.binary_search_by(|it| it.path().cmp(path)).ok();
        let kept = current.as_ref().and_then(|(path, index)| match instances.get(*index) {
            Some(instance) if instance.path() == path => Some(*index),
            _ => position(path),
        });
        let chosen = kept.map_or_else(|| self.next.choose(instances), |index| &instances[index]);
        *current = Some((chosen.path().clone(), kept.unwrap_or_default()));
        chosen
    }
}
