//! See [`fuzz::log`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(log);
