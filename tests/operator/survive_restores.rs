//! An etcd goes back in time: it is restored, cloned or wiped.
