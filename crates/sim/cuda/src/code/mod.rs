//! Loaded code: modules and their functions in one context, libraries and their kernels in all.

pub mod function;
pub mod image;
pub mod library;
pub mod module;
mod ptx;

use crate::prelude::*;
use function::Function;
use library::{Kernel, Library};
use module::Module;

pub struct Code {
    pub functions: Table<CUfunc_st, Function>,
    modules: Table<CUmod_st, Module>,
    libraries: Table<CUlib_st, Library>,
    kernels: Table<CUkern_st, Kernel>,
    /// Libraries go into every context at once, not when first needed.
    eager: bool,
}

impl Code {
    pub fn new() -> Self {
        Self {
            functions: Table::new(INVALID_HANDLE),
            modules: Table::new(INVALID_HANDLE),
            libraries: Table::new(INVALID_HANDLE),
            kernels: Table::new(INVALID_HANDLE),
            eager: std::env::var("CUDA_MODULE_LOADING").is_ok_and(|mode| mode == "EAGER"),
        }
    }

    pub fn forget_context(&mut self, context: ContextId) {
        self.functions.retain(|function| function.context != context);
        self.modules.retain(|module| module.context != context);
    }
}
