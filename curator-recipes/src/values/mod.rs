//! The values recipes.
