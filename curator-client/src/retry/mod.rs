//! Retry policies, and loops that follow them.
//!
//! A [`RetryPolicy`] decides only how often and how soon to try again. It does not decide whether
//! that is *safe*. A write whose outcome is unknown is repeated only if the caller has said that a
//! second copy is harmless.

mod policy;
mod retries;
mod retry_loop;

pub use policy::{ExponentialBackoff, Forever, NTimes, RetryPolicy, UntilElapsed};
pub use retries::Retries;
pub use retry_loop::RetryLoop;
