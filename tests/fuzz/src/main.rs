#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<gpufrac_fuzz::Target> =
    LazyLock::new(|| gpufrac_fuzz::named(&std::env::var("FUZZ_TARGET").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
