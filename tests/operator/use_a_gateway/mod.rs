//! Tenants that are served through a gateway.

mod compare_with_etcd;
mod keep_data;
mod keep_histories_linear;
mod keep_tenants_apart;
mod meet_limits;
mod run_it;
mod serve_real_clients;
