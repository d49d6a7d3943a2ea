//! The leader recipes.
