//! A migration deletes keys only while another etcd is seen to hold them.
