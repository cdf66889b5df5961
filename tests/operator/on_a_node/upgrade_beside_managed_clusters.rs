//! The operator takes over the managed clusters of the last release.
