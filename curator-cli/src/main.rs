//! curatorctl, a command line for ZooKeeper, its locks and BookKeeper ledgers.

fn main() {}
