//! What happens as the library loads, and at `cuInit`.

use crate::driver::library::libraries;
use crate::session::Session;
use std::ffi::c_uint;

hooks! {
    cuda::[cuInit](flags: c_uint) => |call| {
        let session = Session::get()?;
        call.pass()?;
        libraries::cuda.pin();
        session.map_or(Ok(()), |session| session.tenancy.check_table())
    };
}

/// The dynamic linker runs this before the program's `main`, so that children find their tenant
/// even if their parent never uses CUDA.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        _ = std::panic::catch_unwind(gpufrac_settings::hand_down);
    }
    on_load
};
