//! Where the checkout is.

use std::env;
use std::path::PathBuf;

pub fn root() -> PathBuf {
    // The value at run time is still right after the checkout has moved.
    let mut folder = env::var_os("CARGO_MANIFEST_DIR")
        .map_or_else(|| env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    folder.pop();
    folder
}
