//! The operator's real binary against real servers, seen only as its users see it.
//!
//! Start at [`support::Scene`].

#![recursion_limit = "256"]

mod support;

mod allow_namespaces;
mod back_up;
mod bound_reads;
mod bring_certificates;
mod choose_prefixes;
mod connect_a_cluster;
mod create_a_tenant;
mod delete_things;
mod follow_the_tutorial;
mod install_the_chart;
mod issue_certificates;
mod keep_etcd_small;
mod keep_the_last_copy;
mod limit_usage;
mod make_mistakes;
mod mount_outputs;
mod move_a_tenant;
mod on_a_node;
mod pause_objects;
mod reach_the_limits;
mod read_the_manual;
mod refuse_a_move;
mod refuse_managed_specs;
mod repair_drift;
mod report_to_gitops;
mod restore_a_tenant;
mod rotate_passwords;
mod run_a_fleet;
mod run_replicas;
mod run_the_binary;
mod serve_real_clients;
mod spare_the_target;
mod stay_at_rest;
mod stay_safe_when_stuck;
mod survive_backup_faults;
mod survive_bad_objects;
mod survive_chaos;
mod survive_crashes;
mod survive_during_a_move;
mod survive_during_a_restore;
mod survive_outages;
mod survive_restores;
mod take_tenants_back;
mod upgrade_the_operator;
mod use_a_gateway;
mod use_cert_manager;
mod use_each_etcd_release;
mod use_each_kubernetes_release;
mod watch_it_work;
