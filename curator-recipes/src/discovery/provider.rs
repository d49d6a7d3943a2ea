//! Choosing an instance of a service for each call.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::health::{Health, InstanceKey};
use super::{DownPolicy, RoundRobin, ServiceCache, ServiceInstance, Strategy};
use crate::cache::{CacheBuilder, Entry, Snapshot};
use crate::{Deadline, Result};

/// Chooses among the instances of one service, from a cache. Clones share their state.
///
/// Ask it for an instance before each call, and report failed calls with
/// [`note_error`](Self::note_error). During an outage of ZooKeeper it keeps using the instances
/// that it last saw.
///
/// It keeps a list of the usable instances, so a choice takes the same time however many there are.
/// After an instance has changed, gone down or come back up, the next choice rebuilds that list.
#[derive(Clone)]
pub struct ServiceProvider {
    cache: ServiceCache,
    chooser: Arc<Chooser>,
}

struct Chooser {
    strategy: Arc<dyn Strategy>,
    filters: Vec<Filter>,
    /// Code that needs both locks takes `usable` first. This lock is never held while a filter
    /// runs.
    health: Mutex<Health>,
    usable: Mutex<Option<Arc<Usable>>>,
}

/// The instances to choose from.
struct Usable {
    instances: Vec<Entry<ServiceInstance>>,
    /// The snapshot of the cache that `instances` was selected from.
    source: Snapshot<ServiceInstance>,
    /// When the list must be rebuilt, because an instance that is down may be up again by then.
    until: Deadline,
}

type Filter = Arc<dyn Fn(&ServiceInstance) -> bool + Send + Sync>;

/// A [`ServiceProvider`] that has not started. Awaiting it starts it and loads the instances.
///
/// Providers that start from clones of one builder share its strategy.
#[derive(Clone)]
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct ServiceProviderBuilder {
    cache: Result<CacheBuilder<ServiceInstance>>,
    strategy: Arc<dyn Strategy>,
    filters: Vec<Filter>,
    down_policy: DownPolicy,
}

impl ServiceProvider {
    /// One of the [`instances`](Self::instances), if there is any.
    pub fn instance(&self) -> Option<Entry<ServiceInstance>> {
        let usable = &self.usable().instances;
        (!usable.is_empty()).then(|| self.chooser.strategy.choose(usable).clone())
    }

    /// The instances that are enabled, pass the filters and are not down.
    #[doc(alias = "getAllInstances")]
    pub fn instances(&self) -> Vec<Entry<ServiceInstance>> {
        self.usable().instances.clone()
    }

    /// Notes that a call to `instance` failed. See [`DownPolicy`].
    pub fn note_error(&self, instance: &Entry<ServiceInstance>) {
        let has_gone_down = self.chooser.health.lock().note_error(key(instance), Instant::now());
        if has_gone_down {
            *self.chooser.usable.lock() = None;
        }
    }

    fn usable(&self) -> Arc<Usable> {
        let mut kept = self.chooser.usable.lock();
        let source = self.cache.snapshot();
        kept.take_if(|kept| kept.until.has_passed() || !kept.source.has_same_nodes(&source));
        kept.get_or_insert_with(|| Arc::new(self.chooser.pick_usable(source))).clone()
    }

    /// The cache of all instances, for its events and its status.
    pub fn cache(&self) -> &ServiceCache {
        &self.cache
    }
}

impl Chooser {
    fn pick_usable(&self, source: Snapshot<ServiceInstance>) -> Usable {
        let is_wanted =
            |it: &ServiceInstance| it.enabled && self.filters.iter().all(|filter| filter(it));
        let mut instances: Vec<_> =
            source.iter().filter(|entry| is_wanted(entry.value())).cloned().collect();
        let (health, now, mut until) = (self.health.lock(), Instant::now(), Deadline::Never);
        instances.retain(|instance| {
            let Some(down_for) = health.down_for(&key(instance), now) else { return true };
            until = until.min(Deadline::after(down_for));
            false
        });
        Usable { instances, source, until }
    }
}

fn key(instance: &Entry<ServiceInstance>) -> InstanceKey {
    (instance.path().clone(), instance.value().registration_time_utc)
}

impl ServiceProviderBuilder {
    pub(super) fn new(cache: Result<CacheBuilder<ServiceInstance>>) -> Self {
        let strategy = Arc::new(RoundRobin::default());
        Self { cache, strategy, filters: Vec::new(), down_policy: DownPolicy::default() }
    }

    /// How to choose an instance. The default is [`RoundRobin`].
    pub fn strategy(mut self, strategy: impl Strategy) -> Self {
        self.strategy = Arc::new(strategy);
        self
    }

    /// Skips the instances that `filter` rejects. The provider remembers the answers, so they must
    /// depend only on the instance. Use a [`Strategy`] for anything that varies from call to call.
    #[doc(alias = "additionalFilter")]
    pub fn filter(
        mut self,
        filter: impl Fn(&ServiceInstance) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filters.push(Arc::new(filter));
        self
    }

    /// When to skip an instance whose calls have been failing.
    pub fn down_policy(mut self, policy: DownPolicy) -> Self {
        self.down_policy = policy;
        self
    }

    /// Starts the provider, which has no instances until its cache is loaded.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`](crate::ErrorKind::InvalidPath) for a name that no node can have.
    pub fn start(self) -> Result<ServiceProvider> {
        let (cache, chooser) = self.into_parts()?;
        Ok(ServiceProvider { cache: cache.start()?, chooser })
    }

    fn into_parts(self) -> Result<(CacheBuilder<ServiceInstance>, Arc<Chooser>)> {
        let Self { cache, strategy, filters, down_policy } = self;
        let (health, usable) = (Health::new(down_policy).into(), Mutex::default());
        Ok((cache?, Arc::new(Chooser { strategy, filters, health, usable })))
    }
}

impl IntoFuture for ServiceProviderBuilder {
    type Output = Result<ServiceProvider>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let (cache, chooser) = self.into_parts()?;
            Ok(ServiceProvider { cache: cache.await?, chooser })
        }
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
