//! How tenants are named and told apart.

use crate::Expected;
use std::fmt;
use std::str::FromStr;

const SLURM_PREFIX: &str = "slurm:";

/// Text that is safe to print: no control characters, and short enough for the table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantName(String);

impl TenantName {
    pub const MAX_BYTES: usize = 128;
    /// No login has a colon, so users and named tenants never share a name.
    pub const USER_PREFIX: &str = "user:";

    /// For text that nobody chose as a name, such as a host name or bytes from the table.
    pub fn lossy(text: &str) -> Self {
        let text = text.trim();
        let mut name = String::with_capacity(text.len().min(Self::MAX_BYTES));
        for character in text.chars().map(|it| if is_plain(it) { it } else { '?' }) {
            if name.len() + character.len_utf8() > Self::MAX_BYTES {
                break;
            }
            name.push(character);
        }
        // The cut may fall after a space, which the next reading would drop.
        name.truncate(name.trim_end().len());
        Self(if name.is_empty() { "?".into() } else { name })
    }

    /// The tenant that a user's processes are in unless they name another grant.
    pub fn of_user(login: &str) -> Self {
        Self::lossy(&format!("{}{login}", Self::USER_PREFIX))
    }

    /// The user's login, if this is the name of a user's own tenant.
    pub fn login(&self) -> Option<&str> {
        self.0.strip_prefix(Self::USER_PREFIX)
    }

    /// The tenant of a Slurm job, on each of its nodes.
    pub fn of_slurm_job(id: u32) -> Self {
        Self(format!("{SLURM_PREFIX}{id}"))
    }

    /// The job's id, if this is the name of a Slurm job's tenant.
    pub fn slurm_job(&self) -> Option<u32> {
        self.0.strip_prefix(SLURM_PREFIX)?.parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// `text`, with a question mark for each character that isn't safe to print.
pub fn printable(text: &str) -> String {
    text.replace(|character| !is_plain(character), "?")
}

/// Control characters and direction overrides could redraw a terminal.
fn is_plain(character: char) -> bool {
    !character.is_control()
        && !matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

impl FromStr for TenantName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let name = Self::lossy(text);
        if name.0 == text.trim() {
            Ok(name)
        } else {
            Err(Expected("a name of 1 to 128 bytes with no control characters"))
        }
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Processes with equal keys are one tenant. Stored in the table, so the hash must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantKey(pub u64);

impl TenantKey {
    /// A tenant that declared itself: two users may pick the same name.
    pub fn named(owner_uid: u32, name: &TenantName) -> Self {
        Self::hash(b'n', owner_uid.into(), name.0.bytes())
    }

    pub fn granted(name: &TenantName) -> Self {
        Self::hash(b'g', 0, name.0.bytes())
    }

    pub fn container(mount_namespace: u64, host_name: &TenantName) -> Self {
        Self::hash(b'c', mount_namespace, host_name.0.bytes())
    }

    /// The processes that have `seed` and `text` in common.
    pub fn tree(seed: u64, text: &str) -> Self {
        Self::hash(b't', seed, text.bytes())
    }

    /// The processes that name one file: it has this device and inode, or its folder has.
    pub fn file((device, inode): (u64, u64), name: &[u8]) -> Self {
        Self::hash(b'f', device, inode.to_le_bytes().into_iter().chain(name.iter().copied()))
    }

    /// 64-bit FNV-1a.
    fn hash(kind: u8, scope: u64, name: impl Iterator<Item = u8>) -> Self {
        let bytes = [kind].into_iter().chain(scope.to_le_bytes()).chain(name);
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_case_and_punctuation() {
        assert_eq!(" Team A/ü\"x ".parse::<TenantName>().unwrap().as_str(), "Team A/ü\"x");
    }

    #[test]
    fn names_that_could_redraw_a_terminal_are_refused() {
        for text in ["", "a\x1b[2J", "a\nb", "a\u{202e}b", &"x".repeat(129)] {
            assert!(text.parse::<TenantName>().is_err(), "{text:?}");
        }
        assert_eq!(TenantName::lossy("a\x1b[2J").as_str(), "a?[2J");
    }

    #[test]
    fn a_name_that_is_cut_after_a_space_reads_back_the_same() {
        let name = TenantName::lossy(&format!("{} yz", "x".repeat(127)));
        assert_eq!(name.as_str().parse(), Ok(name));
    }
}
