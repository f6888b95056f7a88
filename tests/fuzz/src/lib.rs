//! What gpufrac's parsers promise for any input. A target panics where a promise is broken.
//!
//! `cargo test` gives each target its files in `seeds/`, cut short and with bytes changed.
//! `tests/fuzz/run` gives it to libFuzzer. An input that once failed is kept as a seed.

mod check;
#[cfg(test)]
mod tests;

pub type Target = fn(&[u8]);

macro_rules! targets {
    ($($name:ident),+) => {
        const TARGETS: &[(&str, Target)] = &[$((stringify!($name), $name::run)),+];
    };
}

mod config;
mod grants;
mod hami;
mod layout;
mod request;
mod settings;
mod slurm;
mod stored;
mod tree;
mod usage;
mod values;
targets!(config, grants, hami, layout, request, settings, slurm, stored, tree, usage, values);

/// # Panics
/// If no target has this name.
pub fn named(name: &str) -> Target {
    TARGETS.iter().find(|target| target.0 == name).expect("no such target; see tests/fuzz/seeds").1
}
