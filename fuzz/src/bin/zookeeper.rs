//! See [`fuzz::zookeeper`].

#![cfg_attr(fuzzing, no_main)]

fuzz::target!(zookeeper);
