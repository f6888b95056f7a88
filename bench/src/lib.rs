//! A load generator for any CUDA driver, and the benchmark built on it.

pub mod load;
mod stats;

pub use stats::percentile;
