//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(2379), failure_persistence: None, ..Config::default() }
}
