//! A real Kubernetes control plane, and an administrator's client for it.

mod api_server;
mod client;
mod control_plane;
mod guest;
mod object;
mod webhook;

pub(crate) use self::api_server::api_server_profile;
pub use self::guest::Guest;
pub use self::{
    api_server::{ApiEndpoint, ApiServer, Kubernetes},
    client::{Kube, config_map, secret},
    control_plane::ControlPlane,
    object::{Condition, Event, Object},
    webhook::Webhook,
};
