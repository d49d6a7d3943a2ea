//! The barriers recipes.
