//! The functions of CUDA 13.0 that aren't simulated.
//!
//! They have to exist, because some clients refuse a driver that lacks a function they will never
//! call. Each says once that it isn't simulated, and fails. `build.rs` works out the list.

use crate::driver::complain;
use crate::prelude::*;
use std::sync::Once;

macro_rules! refuse {
    ($($name:ident)*) => {
        $(
            // The C calling convention lets a function ignore its arguments.
            #[unsafe(no_mangle)]
            extern "C" fn $name() -> CUresult {
                static EXPLAINED: Once = Once::new();
                explain(&EXPLAINED, stringify!($name))
            }
        )*

        pub fn export(name: &str) -> Option<*mut c_void> {
            match name {
                $(stringify!($name) => Some($name as *mut c_void),)*
                _ => None,
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/missing.rs"));

#[inline(never)]
fn explain(once: &Once, name: &str) -> CUresult {
    if crate::checkpoint::is_blocking() {
        crate::checkpoint::block();
    }
    once.call_once(|| complain(&format!("{name} isn't simulated")));
    CUDA_ERROR_NOT_SUPPORTED
}
