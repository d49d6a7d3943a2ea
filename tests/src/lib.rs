//! Tests that cross crates or need the Java clients.
