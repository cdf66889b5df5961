//! Continuous backups of etcd in an object store, and restores from them. It has no Kubernetes code.
//!
//! A *base* is every key at one revision. The *log* is every change, in numbered *segments*. A *chain*
//! is one unbroken log with its bases. A [`Recorder`] writes a chain, and a [`Snapshot`] folds a base
//! and the log into the keys at one revision. A *window* is a span of time that can be restored.

mod base;
mod catalog;
mod chain;
mod clock;
mod encryption;
mod error;
mod fold;
mod format;
mod layout;
mod listing;
mod log;
mod object;
mod recorder;
pub mod restore;
mod retention;
mod schedule;
mod snapshot;
mod store;
mod verify;
#[cfg(test)]
mod with_etcd;

pub use catalog::{Catalog, Unreadable, clusters};
pub use chain::Chain;
pub use clock::{Window, longest_windows, timestamp};
pub use encryption::Keys;
pub use error::{Error, Result};
pub use fold::Fold;
pub use format::{Base, Entry, Origin};
pub use layout::ClusterName;
pub use recorder::{Progress, Recorder, RecorderHandle, Settings, Source};
pub use schedule::Schedule;
pub use snapshot::{Snapshot, Target};
pub use store::{Credentials, Location, S3Options, Store};
pub use verify::verify_chain;
