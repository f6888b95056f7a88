//! A load generator for any CUDA driver, and the benchmark built on it.

mod interrupt;
pub mod load;
mod stats;
mod suite;

pub use stats::percentile;
pub use suite::{Options, Product, bench};
