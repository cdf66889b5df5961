//! Tenants that are served through a gateway.

mod change_access;
mod compare_with_etcd;
mod keep_data;
mod keep_histories_linear;
mod keep_tenants_apart;
mod meet_limits;
mod move_unnoticed;
mod run_it;
mod serve_real_clients;
mod survive_a_cutover;
