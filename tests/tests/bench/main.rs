//! The measuring tools themselves. What they measure is tested in the other areas.

mod command;
mod gpu_check;
mod load;
mod replay;
