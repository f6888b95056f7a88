//! `gpufrac bench`, on the files that come with this binary.

use crate::libraries;
use anyhow::Result;
use gpufrac_bench::{Options, Product};

pub fn run(options: &Options) -> Result<()> {
    let (program, shim) = (libraries::this_program()?, libraries::working_shim()?);
    gpufrac_bench::bench(options, &Product { program, shim, simulator_dir: libraries::dir()? })
}
