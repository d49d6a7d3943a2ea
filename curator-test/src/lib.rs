//! Real ZooKeeper servers, bookies and injected faults for tests.
