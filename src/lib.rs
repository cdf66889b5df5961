mod api;
mod etcd;
mod pki;
#[cfg(test)]
mod testing;
