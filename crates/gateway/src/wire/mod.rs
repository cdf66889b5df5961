//! etcd's messages, as protobuf and as JSON. Keys and values are `Bytes`, so decoding copies none.

pub(crate) mod frame;
mod json;
mod messages;
mod shape;
mod walk;

pub use self::messages::*;
pub(crate) use self::shape::check_txn_shape;

/// A message that has both encodings.
pub trait Message:
    prost::Message + Default + serde::Serialize + serde::de::DeserializeOwned + 'static
{
}
impl<T> Message for T where
    T: prost::Message + Default + serde::Serialize + serde::de::DeserializeOwned + 'static
{
}
