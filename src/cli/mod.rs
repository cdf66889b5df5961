//! The commands of the binary.

mod access;
mod backup;
mod gateway;
mod run;

pub use self::backup::{BackupCommand, backup};
pub use self::gateway::{GatewayArguments, gateway};
pub use self::run::run;
use crate::error::Error;

/// The CustomResourceDefinitions, as YAML documents.
pub fn crds() -> Result<String, Error> {
    let document = |definition| match serde_saphyr::to_string(&definition) {
        Ok(yaml) => Ok(format!("---\n{yaml}")),
        Err(error) => Err(Error(format!("cannot print the CRDs: {error}"))),
    };
    api::definitions().into_iter().map(document).collect()
}
