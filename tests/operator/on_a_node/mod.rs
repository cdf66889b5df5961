//! Tests that need real pods, and so Linux and root. Start at `support::on_node`.

mod alone;
mod crash_beside_managed_clusters;
mod heal_managed_clusters;
mod keep_managed_data;
mod restore_from_backups;
mod restore_managed_clusters;
mod rotate_managed_certificates;
mod run_a_gateway;
mod run_managed_clusters;
mod run_the_image;
mod survive_admission;
mod trust_the_node;
mod update_managed_clusters;
mod upgrade_beside_managed_clusters;
mod use_cert_manager;
mod use_each_etcd_release;
