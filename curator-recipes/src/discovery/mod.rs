//! Service discovery: instances announce themselves, and their clients choose among them.
//!
//! ```
//! use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};
//!
//! # use curator_recipes::Curator;
//! # async fn run(zk: Curator) -> curator_recipes::Result<()> {
//! let discovery = ServiceDiscovery::new(&zk, "/services")?;
//! let registration = discovery.register(ServiceInstance::new("billing", "10.0.0.7", 8080)).await?;
//!
//! let billing = discovery.provider("billing").await?;
//! if let Some(instance) = billing.instance() {
//!     println!("{}", instance.value().uri());
//! }
//! # Ok(())
//! # }
//! # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
//! ```
//!
//! # Layout
//! An instance is the node `<base>/<service>/<id>`, under temporary parents, with Java Curator's JSON.
//! Its [`ServiceType`] says whether the node is ephemeral.
//!
//! # Suspension and expiry
//! A registered instance does not change while its session lives. A dynamic instance disappears
//! when its session expires, and is registered again in the next session. During an outage, caches
//! and providers keep the instances that they last saw. They catch up afterwards.

#[cfg(feature = "tower")]
mod discover;
mod health;
mod instance;
mod payload;
mod provider;
mod registration;
mod spring;
mod strategy;
mod uri_spec;

#[cfg(feature = "tower")]
pub use discover::Discover;
pub use health::DownPolicy;
pub use instance::{ServiceInstance, ServiceType};
pub use payload::Payload;
pub use provider::{ServiceProvider, ServiceProviderBuilder};
pub use registration::Registration;
pub use strategy::{Random, RoundRobin, Sticky, Strategy};
pub use uri_spec::UriSpec;

use crate::cache::{Cache, CacheBuilder};
use crate::{BoxError, Codec, Curator, Error, ErrorKind, Json, Node, Result, ZPath, unless};

/// A cache of one service's instances, disabled ones included.
pub type ServiceCache = Cache<ServiceInstance>;

/// The services below one base path. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct ServiceDiscovery {
    zk: Curator,
    base: ZPath,
}

impl ServiceDiscovery {
    /// The services below `base`, which is `/services` for Spring Cloud. It sends no request.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, base: impl AsRef<str>) -> Result<Self> {
        Ok(Self { zk: zk.unpinned(), base: ZPath::from_setting(base.as_ref())? })
    }

    /// Registers an instance for as long as the returned [`Registration`] is kept.
    ///
    /// If another session has a dynamic instance with the same id, this waits for that session to
    /// end. That happens when a process restarts before its old session has expired.
    ///
    /// # Errors
    /// Those of
    /// [`PersistentNode::wait_until_present`](crate::nodes::PersistentNode::wait_until_present), or
    /// [`ErrorKind::InvalidPath`] for a name or an id that no node can have.
    ///
    /// # Cancel safety
    /// Dropping the future leaves no node.
    #[doc(alias = "registerService")]
    pub async fn register(&self, instance: ServiceInstance) -> Result<Registration> {
        let path = self.service_path(&instance.name)?.child(&instance.id)?;
        Registration::start(&self.zk, path, instance).await
    }

    /// The names of all services, sorted. A service that has lost its last instance is listed until
    /// its empty node is deleted.
    ///
    /// # Errors
    /// Those of [`Curator::children`], except that a missing base has no services.
    #[doc(alias = "queryForNames")]
    pub async fn names(&self) -> Result<Vec<String>> {
        self.sorted_children(&self.base).await
    }

    /// All instances of a service, including disabled ones. An instance that cannot be read or
    /// parsed is left out, and reported to [`Curator::background_errors`].
    ///
    /// # Errors
    /// Those of [`Curator::children`], except that a missing service has no instances.
    #[doc(alias = "queryForInstances")]
    pub async fn instances(&self, name: impl AsRef<str>) -> Result<Vec<ServiceInstance>> {
        let service = self.service_path(name.as_ref())?;
        let ids = self.sorted_children(&service).await?;
        let paths = ids.iter().map(|id| service.child(id)).collect::<Result<Vec<_>>>()?;
        let nodes = self.zk.get_many(&paths).await?;
        let parsed = paths.iter().zip(nodes).filter_map(|(path, node)| {
            parse(path, node).map_err(|error| self.zk.report_background_error(error)).ok()?
        });
        Ok(parsed.collect())
    }

    /// One instance, or `None` if it does not exist. For a sequential instance, `id` must include
    /// the sequence number.
    ///
    /// # Errors
    /// Those of [`Curator::get`], or [`ErrorKind::InvalidData`] if the node holds no instance.
    #[doc(alias = "queryForInstance")]
    pub async fn instance(
        &self,
        name: impl AsRef<str>,
        id: impl AsRef<str>,
    ) -> Result<Option<ServiceInstance>> {
        let path = self.service_path(name.as_ref())?.child(id.as_ref())?;
        parse(&path, self.zk.get(&path).await)
    }

    /// Starts a cache of a service's instances, and waits until it is loaded. The service need not exist.
    ///
    /// # Errors
    /// Those of [`Cache::ready`].
    #[doc(alias = "serviceCacheBuilder")]
    pub async fn cache(&self, name: impl AsRef<str>) -> Result<ServiceCache> {
        self.cache_builder(name.as_ref())?.await
    }

    /// A builder for a provider, which chooses among a service's instances.
    #[doc(alias = "serviceProviderBuilder")]
    pub fn provider(&self, name: impl AsRef<str>) -> ServiceProviderBuilder {
        ServiceProviderBuilder::new(self.cache_builder(name.as_ref()))
    }

    /// The service's own node holds no instance, and is not parsed (CURATOR-574).
    fn cache_builder(&self, name: &str) -> Result<CacheBuilder<ServiceInstance>> {
        let nodes = Cache::children(&self.zk, self.service_path(name)?).skip_undecodable();
        Ok(nodes.decode_with(|_, node| decode(&node)))
    }

    fn service_path(&self, name: &str) -> Result<ZPath> {
        match ZPath::from_setting(name)? {
            name if name.is_root() => {
                Err(Error::not_sent(ErrorKind::InvalidPath, "a service needs a name"))
            }
            name => Ok(self.base.join(&name)),
        }
    }

    async fn sorted_children(&self, path: &ZPath) -> Result<Vec<String>> {
        let listed = unless(ErrorKind::NoNode, self.zk.children(path).await)?;
        let mut names = listed.map(|listed| listed.names).unwrap_or_default();
        names.sort_unstable();
        Ok(names)
    }
}

fn parse(path: &ZPath, read: Result<Node>) -> Result<Option<ServiceInstance>> {
    let Some(node) = unless(ErrorKind::NoNode, read)? else { return Ok(None) };
    decode(&node).map_err(|cause| {
        let detail = format!("not a service instance: {cause}");
        Error::not_sent(ErrorKind::InvalidData, detail).with_path(path.clone()).with_source(cause)
    })
}

/// Parses an instance. Returns `None` for an empty node that exists only as a parent, which happens
/// when a service has a slash in its name.
fn decode(node: &Node) -> Result<Option<ServiceInstance>, BoxError> {
    if node.data.is_empty() && (node.stat.version == 0 || crate::ops::is_temporary(&node.stat)) {
        return Ok(None);
    }
    let mut instance: ServiceInstance = Json.decode(&node.data)?;
    instance.enabled &= spring::is_up(&instance);
    Ok(Some(instance))
}
