//! See [`fuzz::export`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(export);
