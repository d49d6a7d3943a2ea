//! The plain values that every layer speaks of. Nothing here does I/O.

pub(crate) mod backoff;
pub(crate) mod digest;
pub(crate) mod dlsn;
pub(crate) mod entry;
pub(crate) mod ids;
pub(crate) mod position;
pub(crate) mod quorum;
pub(crate) mod settings;
pub(crate) mod shortage;
