//! Elections.

mod latch;
mod observer;
mod publishing;
mod selector;

use curator_recipes::Curator;
use curator_recipes::leader::LeaderLatch;

use crate::locks::PATH;

fn latch(zk: &Curator, id: &str) -> LeaderLatch {
    LeaderLatch::new(zk, PATH).unwrap().id(id)
}
