//! The cache recipes.
