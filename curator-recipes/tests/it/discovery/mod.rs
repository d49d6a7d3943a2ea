//! Service discovery.

mod providers;
mod registry;

use curator_recipes::Curator;
use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};

fn discovery(zk: &Curator) -> ServiceDiscovery {
    ServiceDiscovery::new(zk, "/services").unwrap()
}

fn instance(id: &str) -> ServiceInstance {
    ServiceInstance { id: id.into(), ..ServiceInstance::new("billing", id, 80) }
}
