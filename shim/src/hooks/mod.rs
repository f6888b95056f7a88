//! The library's exports. A hook reads the program's arguments, finds the session and the GPU, and
//! calls memory, compute or both. This is the only place where those two meet.

mod allocations;
mod contexts;
mod graphs;
mod init;
mod launches;
mod lookups;
mod modules;
mod nvml;
mod prologue;
mod queries;
mod streams;
