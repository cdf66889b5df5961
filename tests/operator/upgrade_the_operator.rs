//! The operator takes over what the last release stored.
