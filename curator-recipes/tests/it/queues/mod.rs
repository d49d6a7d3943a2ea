//! The queues recipes.
