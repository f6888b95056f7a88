//! The clock that all the processes of the machine share.

use gpufrac_scheduler::Ns;
use std::time::Duration;

pub fn now() -> Ns {
    gpufrac_table::now_ns().cast_signed()
}

pub fn time_until(time: Ns) -> Duration {
    Duration::from_nanos((time - now()).max(0).cast_unsigned())
}
