//! Replicated ledgers and logs on Apache BookKeeper.
