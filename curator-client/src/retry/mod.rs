//! When to try again, and loops that do.
//!
//! A [`RetryPolicy`] decides how often and how soon. Whether trying again is *safe* is never its
//! business: a write whose outcome is unknown is repeated only if the caller says it is harmless.

mod policy;
mod retries;
mod retry_loop;

pub use policy::{ExponentialBackoff, Forever, NTimes, RetryPolicy, UntilElapsed};
pub use retries::Retries;
pub use retry_loop::RetryLoop;
