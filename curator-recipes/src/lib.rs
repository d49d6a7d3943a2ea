//! Locks, elections, caches, queues and discovery on ZooKeeper, compatible with Apache Curator.
