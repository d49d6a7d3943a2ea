//! See [`fuzz::dlog`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(dlog);
