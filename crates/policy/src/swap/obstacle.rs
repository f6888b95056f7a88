//! Why a process of a swappable tenant stays resident.

use std::fmt;

macro_rules! obstacles {
    ($($variant:ident, $word:literal, $clause:literal;)+) => {
        /// The table stores each by its place in this list, so a new one goes at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Obstacle { $($variant),+ }

        impl Obstacle {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in JSON.
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        /// What follows "it stays resident because".
        impl fmt::Display for Obstacle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $clause),+ })
            }
        }
    };
}

impl Obstacle {
    /// Whether it keeps the process's neighbours resident too.
    pub fn binds_everyone(self) -> bool {
        matches!(self, Self::Mig | Self::Mps | Self::OldDriver | Self::TrialFailed)
    }
}

obstacles! {
    StartedFixed, "started_fixed", "it started before swap was turned on";
    ManagedMemory, "managed_memory", "it has used managed memory";
    SharedMemory, "shared_memory", "it has shared GPU memory or events with another process";
    Interop, "interop", "it has shared GPU memory with a graphics API or a device";
    SeveralGpus, "several_gpus", "its program uses several GPUs";
    Mig, "mig", "it runs on a MIG device";
    Mps, "mps", "it runs under MPS";
    OldDriver, "old_driver", "the driver is older than 570, and can't checkpoint a process";
    TrialFailed, "trial_failed", "a trial swap failed on this GPU";
    Untried, "untried", "the card has had no room for a trial swap yet";
    NoCompanion, "no_companion", "the card's free memory can't be read from outside it";
    HostMemory, "host_memory", "the host, or its cgroup, has too little free memory";
    UnfinishedWork, "unfinished_work", "its work on the GPU didn't finish in time";
    Capturing, "capturing", "it is capturing a graph";
    DriverError, "driver_error", "the driver wouldn't checkpoint it";
    Exiting, "exiting", "it is exiting";
    UngatedCall, "ungated_call", "it has looked up more driver functions than the shim can watch";
    Lost, "lost", "the driver failed to restore it";
}
