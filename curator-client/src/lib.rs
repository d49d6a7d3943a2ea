//! Managed ZooKeeper sessions on tokio: wire protocol, failover, leases and retries.
