//! Tests that need real pods, and so Linux and root. Start at `support::on_node`.

mod alone;
mod run_managed_clusters;
mod run_the_image;
mod tend_managed_clusters;
mod trust_the_node;
