//! What every reconciler runs on: watches, caches, the driver, background tasks and leader election.

mod background;
mod backoff;
mod cache;
mod conditions;
mod driver;
mod error;
mod kubernetes;
mod leader;
mod limiter;
mod metadata;
mod parsed;
mod salvage;
mod scope;
mod services;
mod signals;
mod waker;
mod watch_errors;
mod watches;

pub use background::BackgroundTask;
pub use backoff::Backoff;
pub use cache::Cache;
pub use driver::Reconciler;
pub use error::{Outcome, ReconcileError, in_progress};
pub use kubernetes::{Kubernetes, Object, PendingEvent};
pub use leader::Election;
pub use metadata::{is_abandoned, is_paused, is_released, is_terminating};
pub use parsed::Parsed;
pub use salvage::{Salvage, Substitute};
pub use scope::{Kind, Scope};
pub use services::Services;
pub use signals::{Signals, Topic};
pub use waker::Waker;
pub use watches::Watches;
