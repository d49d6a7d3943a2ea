//! Builders, listeners, namespaces and transactions for ZooKeeper, with writes of known outcome.
