//! A Kubernetes operator that makes etcd a shared service.
//!
//! The interface is the custom resources and the command line; this library only backs the binary.

mod accounts;
mod backups;
mod cli;
mod clusters;
mod context;
mod controller;
mod error;
mod index;
mod output;
mod runtime;
mod secret;
mod settings;
mod telemetry;
mod unreadable;

pub use cli::{BackupCommand, backup, crds, run};
pub use error::Error;
pub use settings::Settings;
