//! Metrics and spans.
