use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that runs the same `cases` every time.
///
/// Set `PROPTEST_CASES` in the environment to run more cases, or `PROPTEST_RNG_SEED` to run
/// different ones.
///
/// ```
/// proptest::proptest!(curator_test::proptest_config(64), |(n: u8)| assert!(n / 2 <= n));
/// ```
pub fn proptest_config(cases: u32) -> Config {
    let mut config = Config::default();
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(2181);
    }
    config
}
