//! An object that cannot be read hurts only itself.
