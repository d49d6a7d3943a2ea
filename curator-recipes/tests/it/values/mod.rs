mod atomic;
mod ids;
mod shared;
