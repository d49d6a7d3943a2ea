//! The discovery recipes.
