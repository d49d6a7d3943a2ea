//! The locks recipes.
