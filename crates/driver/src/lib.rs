//! Types and function signatures of the CUDA driver API and NVML.
//!
//! Nothing here links to a driver. Each function is a pointer type named after its export, so the
//! compiler checks every hook, simulated function and lookup against NVIDIA's headers.

#![no_std]

pub mod cuda;
pub mod nvml;
