//! Feeds a service's instances to tower's load balancers.

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{Stream, StreamExt};
use tower::discover::Change;

use super::{ServiceCache, ServiceInstance};
use crate::ZPath;
use crate::cache::{CacheEvent, CacheEvents};

/// A [`tower::discover::Discover`] that yields one tower service for each enabled instance. The key
/// is the instance's path.
///
/// During an outage of ZooKeeper it removes nothing. It keeps its cache running.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Discover<S> {
    events: CacheEvents<ServiceInstance>,
    connect: Connect<S>,
}

type Connect<S> = Box<dyn FnMut(&ServiceInstance) -> Option<S> + Send>;

impl ServiceCache {
    /// The present instances and every change to them, for a tower balancer.
    ///
    /// `connect` makes the tower service for a new or updated instance, or returns `None` to skip
    /// the instance. It is not async, so the service should connect on first use.
    ///
    /// ```
    /// # use std::convert::Infallible;
    /// # use curator_recipes::Curator;
    /// # use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};
    /// use tower::balance::p2c::Balance;
    /// use tower::load::Constant;
    /// use tower::{ServiceExt, service_fn};
    ///
    /// # async fn run(zk: Curator) -> Result<(), tower::BoxError> {
    /// # let discovery = ServiceDiscovery::new(&zk, "/services")?;
    /// # let _listed = discovery.register(ServiceInstance::new("billing", "10.0.0.7", 8080)).await?;
    /// let services = discovery.cache("billing").await?.discover(|instance| {
    ///     let uri = instance.uri();
    ///     Some(service_fn(move |path: &str| std::future::ready(Ok::<_, Infallible>(uri.clone() + path))))
    /// });
    /// let answer = Balance::new(Constant::new(services, 1)).oneshot("/invoices").await?;
    /// # Ok(())
    /// # }
    /// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
    /// # curator_test::run_example(&[], start);
    /// ```
    pub fn discover<S>(
        &self,
        connect: impl FnMut(&ServiceInstance) -> Option<S> + Send + 'static,
    ) -> Discover<S> {
        Discover { events: self.subscribe(), connect: Box::new(connect) }
    }
}

impl<S> Stream for Discover<S> {
    type Item = Result<Change<ZPath, S>, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(event) = ready!(self.events.poll_next_unpin(cx)) {
            let (node, exists) = match &event {
                CacheEvent::Changed { old, new } if old.value() == new.value() => continue,
                CacheEvent::Created(new) | CacheEvent::Changed { new, .. } => (new, true),
                CacheEvent::Deleted(old) => (old, false),
                CacheEvent::Failed(_) | CacheEvent::Status(_) | CacheEvent::Lagged => continue,
            };
            let instance = Some(node.value()).filter(|instance| exists && instance.enabled);
            // We need not track which keys the balancer has. It replaces the service of a known
            // key, and ignores the removal of an unknown key.
            return Poll::Ready(Some(Ok(match instance.and_then(&mut self.connect) {
                Some(service) => Change::Insert(node.path().clone(), service),
                None => Change::Remove(node.path().clone()),
            })));
        }
        Poll::Ready(None)
    }
}

impl<S> fmt::Debug for Discover<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Discover").field(&self.events).finish()
    }
}
