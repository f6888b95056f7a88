//! Settings whose value is one of a few words.

use crate::Expected;
use std::fmt;
use std::str::FromStr;

macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident, $expected:literal {
        $($(#[$attribute:meta])* $variant:ident = $word:literal),+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$attribute])* $variant),+ }

        impl $name {
            /// Every value, in rising order.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl FromStr for $name {
            type Err = Expected;

            fn from_str(text: &str) -> Result<Self, Expected> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Expected($expected)),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),+ })
            }
        }
    };
}

keywords! {
    /// Who goes first within its share, and who borrows last.
    Priority, "high, normal or low" { Low = "low", #[default] Normal = "normal", High = "high" }
}

keywords! {
    /// Whether limits bite, or are only counted against. The stricter sorts first.
    Mode, "enforce or observe" { #[default] Enforce = "enforce", Observe = "observe" }
}

keywords! {
    /// Whether a tenant's memory may be moved to the host while others need the room.
    Swap, "on or off" { #[default] Off = "off", On = "on" }
}

keywords! {
    /// What makes a tenant where none is named: a program with its descendants, or each process.
    Scope, "tree or process" { #[default] Tree = "tree", Process = "process" }
}

keywords! {
    /// How the daemon chooses among the GPUs that a tenant fits on.
    Placement, "spread, pack or auto" { #[default] Auto = "auto", Spread = "spread", Pack = "pack" }
}

keywords! {
    /// What is done to an idle tenant whose room a job waits for. Both swap it out if that is enough.
    OnIdle, "swap or evict" { #[default] Swap = "swap", Evict = "evict" }
}

keywords! {
    LogLevel, "off, error, warn, info or debug" {
        Off = "off", Error = "error", #[default] Warn = "warn", Info = "info", Debug = "debug"
    }
}
