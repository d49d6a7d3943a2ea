//! What the tests that cross crates or need the Java clients have in common.

mod java_peer;
#[cfg(doctest)]
mod manual;
pub mod trial;

pub use java_peer::JavaPeer;
