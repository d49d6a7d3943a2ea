//! See [`fuzz::bookie`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(bookie);
