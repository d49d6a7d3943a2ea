//! What the tests that cross crates or need the Java clients have in common.

mod java_peer;

pub use java_peer::JavaPeer;

/// Runs the examples in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing.md")]
struct TestingManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/queues.md")]
struct QueuesManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/values.md")]
struct ValuesManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/caches.md")]
struct CachesManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/discovery.md")]
struct DiscoveryManual;
