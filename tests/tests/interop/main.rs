//! Tests against the Java clients. Each module drives a program in `tests/java`.

mod ledger;
mod queues;
mod smoke;
mod values;
