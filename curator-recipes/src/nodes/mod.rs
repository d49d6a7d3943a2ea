//! The nodes recipes.
