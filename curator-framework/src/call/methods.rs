//! Macros that give the builders their common methods.

/// The methods that every builder has. The builder needs a field `options`.
macro_rules! call_options {
    () => {
        /// Ends the call at `deadline`, in place of the client's operation timeout.
        pub fn deadline(mut self, deadline: impl Into<$crate::Deadline>) -> Self {
            self.options.deadline = Some(deadline.into());
            self
        }

        /// Ends the call `timeout` from now, in place of the client's operation timeout.
        pub fn timeout(self, timeout: std::time::Duration) -> Self {
            self.deadline(timeout)
        }

        /// Retries by `policy`, in place of the client's.
        pub fn retry_policy(mut self, policy: impl $crate::retry::RetryPolicy) -> Self {
            self.options.policy = Some(std::sync::Arc::new(policy));
            self
        }

        /// Gives the call no deadline, and lets it retry for as long as an [outage](crate::Outage)
        /// lasts. This suits the steps of a wait that has a deadline of its own.
        pub fn patient(mut self) -> Self {
            self.options.policy = Some($crate::call::patient_policy());
            self.deadline($crate::Deadline::Never)
        }
    };
}

/// Makes a builder awaitable, and adds `send` and the methods of `call_options`. The builder needs
/// a method `fn run(self) -> Pending<Output>`.
macro_rules! awaitable {
    ($builder:ty => $output:ty) => {
        impl $builder {
            $crate::call::call_options!();

            /// Queues the call's first request now. The answer can be awaited later.
            #[doc(alias = "inBackground")]
            pub fn send(self) -> $crate::Pending<$output> {
                self.run().started()
            }
        }

        impl IntoFuture for $builder {
            type Output = $crate::Result<$output>;
            type IntoFuture = $crate::Pending<$output>;

            fn into_future(self) -> Self::IntoFuture {
                self.run()
            }
        }
    };
}

/// The methods of a builder that can write exactly once. The builder needs the fields `once` and
/// `receipts`.
macro_rules! once_options {
    () => {
        /// Applies the write [exactly once](crate#writes-and-lost-replies), and reports what became
        /// of it even if its reply is lost.
        pub fn once(self) -> Self {
            Self { once: true, ..self }
        }

        /// As [`once`](Self::once), with the write's slot where `receipts` says.
        pub fn receipts(self, receipts: &$crate::Receipts) -> Self {
            Self { once: true, receipts: Some(receipts.clone()), ..self }
        }
    };
}

pub(crate) use {awaitable, call_options, once_options};
