//! See [`fuzz::queue`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(queue);
