//! Tests that need real pods, and so Linux and root. Start at `support::on_node`.

mod alone;
mod run_the_image;
mod trust_the_node;
