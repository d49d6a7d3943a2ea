//! Choosing an instance of a service for each call.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::health::{Health, Key};
use super::{DownPolicy, RoundRobin, ServiceCache, ServiceInstance, Strategy};
use crate::Result;
use crate::cache::{CacheBuilder, Entry};

/// Chooses among the instances of one service, from a cache. Clones share their state.
///
/// Ask it for an instance before each call, and tell it of failures. During an outage of ZooKeeper it
/// goes on with the instances that it last saw.
#[derive(Clone)]
pub struct ServiceProvider {
    cache: ServiceCache,
    choice: Arc<Choice>,
}

struct Choice {
    strategy: Box<dyn Strategy>,
    filters: Vec<Filter>,
    health: Mutex<Health>,
}

type Filter = Box<dyn Fn(&ServiceInstance) -> bool + Send + Sync>;

/// A [`ServiceProvider`] that has not started. Awaiting it starts it and loads the instances.
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct ServiceProviderBuilder {
    cache: Result<CacheBuilder<ServiceInstance>>,
    choice: Choice,
}

impl ServiceProvider {
    /// One of the [`instances`](Self::instances), if there is any.
    pub fn instance(&self) -> Option<Entry<ServiceInstance>> {
        let usable = self.instances();
        (!usable.is_empty()).then(|| self.choice.strategy.choose(&usable).clone())
    }

    /// The instances that are enabled, pass the filters and are not down.
    #[doc(alias = "getAllInstances")]
    pub fn instances(&self) -> Vec<Entry<ServiceInstance>> {
        let Choice { filters, health, .. } = &*self.choice;
        let is_wanted =
            |it: &ServiceInstance| it.enabled && filters.iter().all(|filter| filter(it));
        let mut usable: Vec<_> = self
            .cache
            .snapshot()
            .iter()
            .filter(|entry| is_wanted(entry.value()))
            .cloned()
            .collect();
        let (health, now) = (health.lock(), Instant::now());
        usable.retain(|instance| !health.is_down(&key(instance), now));
        usable
    }

    /// Notes that a call to `instance` failed. See [`DownPolicy`].
    pub fn note_error(&self, instance: &Entry<ServiceInstance>) {
        self.choice.health.lock().note_error(key(instance), Instant::now());
    }

    /// The cache of all instances, for its events and its status.
    pub fn cache(&self) -> &ServiceCache {
        &self.cache
    }
}

fn key(instance: &Entry<ServiceInstance>) -> Key {
    (instance.path().clone(), instance.value().registration_time_utc)
}

impl ServiceProviderBuilder {
    pub(super) fn new(cache: Result<CacheBuilder<ServiceInstance>>) -> Self {
        let (strategy, health) = (RoundRobin::default(), Health::new(DownPolicy::default()));
        let choice =
            Choice { strategy: Box::new(strategy), filters: vec![], health: health.into() };
        Self { cache, choice }
    }

    /// How to choose, in place of [`RoundRobin`].
    pub fn strategy(mut self, strategy: impl Strategy) -> Self {
        self.choice.strategy = Box::new(strategy);
        self
    }

    /// Passes over the instances that `filter` rejects.
    #[doc(alias = "additionalFilter")]
    pub fn filter(
        mut self,
        filter: impl Fn(&ServiceInstance) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.choice.filters.push(Box::new(filter));
        self
    }

    /// When to pass over an instance that has been failing.
    pub fn down_policy(mut self, policy: DownPolicy) -> Self {
        self.choice.health = Health::new(policy).into();
        self
    }

    /// Starts the provider, which has no instances until its cache is loaded.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`](crate::ErrorKind::InvalidPath) for a name that no node can have.
    pub fn start(self) -> Result<ServiceProvider> {
        Ok(ServiceProvider { cache: self.cache?.start()?, choice: Arc::new(self.choice) })
    }
}

impl IntoFuture for ServiceProviderBuilder {
    type Output = Result<ServiceProvider>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { cache, choice } = self;
        async move { Ok(ServiceProvider { cache: cache?.await?, choice: Arc::new(choice) }) }
            .boxed()
    }
}

impl fmt::Debug for ServiceProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServiceProvider").field(&self.cache).finish()
    }
}

impl fmt::Debug for ServiceProviderBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServiceProviderBuilder").field(&self.cache).finish()
    }
}
