//! The framework's own settings, and their defaults.

use std::sync::Arc;
use std::time::Duration;

use crate::schema::SchemaSet;
use crate::{Acl, AclProvider, Bytes, Compression, Gzip};

/// The settings that all views of a client share.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) operation_timeout: Duration,
    pub(crate) default_data: Bytes,
    pub(crate) acl: Arc<dyn AclProvider>,
    pub(crate) compression: Arc<dyn Compression>,
    pub(crate) compress_all: bool,
    pub(crate) receipt_lifetime: Duration,
    pub(crate) schemas: SchemaSet,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            operation_timeout: Duration::from_secs(60),
            default_data: Bytes::new(),
            acl: Arc::new(Acl::open()),
            compression: Arc::new(Gzip::default()),
            compress_all: false,
            receipt_lifetime: Duration::from_secs(24 * 3600),
            schemas: SchemaSet::default(),
        }
    }
}
