//! A Kubernetes operator that makes etcd a shared service.
//!
//! The interface is the custom resources and the command line; this library only backs the binary.

mod accounts;
mod backups;
mod cli;
mod clusters;
mod context;
mod controller;
mod ensure;
mod error;
mod gateways;
mod index;
mod output;
mod placement;
mod pods;
mod runtime;
mod secret;
mod settings;
mod telemetry;
mod unreadable;

pub use cli::{BackupCommand, GatewayArguments, backup, crds, gateway, run};
pub use error::Error;
pub use settings::Settings;
