//! Runs the examples in the README and the manual, which the published crates cannot reach.

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/administration.md")]
struct Administration;

#[doc = include_str!("../../docs/caches.md")]
struct Caches;

#[doc = include_str!("../../docs/discovery.md")]
struct Discovery;

#[doc = include_str!("../../docs/dlog.md")]
struct Dlog;

#[cfg(feature = "manual")]
#[doc = include_str!("../../docs/drivers.md")]
struct Drivers;

#[doc = include_str!("../../docs/framework.md")]
struct Framework;

#[doc = include_str!("../../docs/ledgers.md")]
struct Ledgers;

#[doc = include_str!("../../docs/locks.md")]
struct Locks;

#[doc = include_str!("../../docs/logs.md")]
struct Logs;

#[doc = include_str!("../../docs/queues.md")]
struct Queues;

#[cfg(feature = "manual")]
#[doc = include_str!("../../docs/security.md")]
struct Security;

#[doc = include_str!("../../docs/services.md")]
struct Services;

#[doc = include_str!("../../docs/sessions.md")]
struct Sessions;

#[doc = include_str!("../../docs/testing.md")]
struct Testing;

// The block marked `test_harness` is compiled with `--test`, so its `#[tokio::test]`s run.
#[doc = include_str!("../../docs/tutorial.md")]
struct Tutorial;

#[doc = include_str!("../../docs/values.md")]
struct Values;

#[doc = include_str!("../../docs/writing-recipes.md")]
struct WritingRecipes;
