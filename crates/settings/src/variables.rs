//! The variables that place and limit a program, as text that can be handed down and compared.

use crate::{VARIABLES, foreign};
use gpufrac_policy::{Scope, Swap};
use std::collections::BTreeMap;
use std::fmt;

/// Ours that a child may set to less than its parent has.
pub const AMOUNTS: [&str; 6] = *VARIABLES.first_chunk().unwrap();
pub const FALLBACK: &str = "GPUFRAC_FALLBACK";
pub const SWAP: &str = "GPUFRAC_SWAP";
const TENANT: &str = "GPUFRAC_TENANT";
const SCOPE: &str = "GPUFRAC_SCOPE";
const MODE: &str = "GPUFRAC_MODE";
/// A child that gives one of these another value has asked to leave its parent's tenant.
const PLACES: [&str; 3] = [TENANT, "GPUFRAC_DIR", foreign::CACHE];
/// Each batch system's name, and its variable for the job. A new job is a new program, though it
/// has the environment of the job that submitted it.
const BATCH_JOBS: [(&str, &str); 3] =
    [("slurm", "SLURM_JOB_ID"), ("pbs", "PBS_JOBID"), ("lsf", "LSB_JOBID")];

/// The characters that separate words and levels, and the one that escapes them.
const ESCAPES: [(&str, &str); 3] = [("^", "^^"), (" ", "^_"), (";", "^,")];

/// Those that are set, by name. None is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables(BTreeMap<String, String>);

fn is_amount(name: &str) -> bool {
    AMOUNTS.contains(&name) || foreign::is_amount(name)
}

fn is_ours(name: &str) -> bool {
    is_amount(name)
        || PLACES.contains(&name)
        || BATCH_JOBS.iter().any(|(_, variable)| *variable == name)
        || [FALLBACK, MODE, SCOPE, SWAP].contains(&name)
        || foreign::MODIFIERS.contains(&name)
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Variables {
    /// Picks ours out of a whole environment.
    fn from_iter<I: IntoIterator<Item = (N, V)>>(environment: I) -> Self {
        let mut variables = Self::default();
        for (name, value) in environment {
            variables.set(name.as_ref(), value.as_ref());
        }
        variables
    }
}

impl Variables {
    /// An empty value unsets it.
    pub fn set(&mut self, name: &str, value: &str) {
        match value.trim() {
            "" => drop(self.0.remove(name)),
            value if is_ours(name) => drop(self.0.insert(name.into(), value.into())),
            _ => {}
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The same, less an amount that was only inherited. That holds already, and must not
    /// override what the child was given, as `GPUFRAC_MEMORY` does a fraction.
    pub(super) fn own(&self, name: &str, parent: Option<&Self>) -> Option<&str> {
        let inherited = parent.and_then(|parent| parent.get(name)).filter(|_| is_amount(name));
        self.get(name).filter(|&value| Some(value) != inherited)
    }

    /// Whether they ask for a tenant or a limit.
    pub fn is_active(&self) -> bool {
        let asks = [TENANT, SCOPE, FALLBACK, MODE, foreign::CACHE];
        let swaps = self.get(SWAP).is_some_and(|swap| swap.parse() != Ok(Swap::Off));
        swaps
            || self.amounts().next().is_some()
            || asks.iter().any(|name| self.0.contains_key(*name))
    }

    pub(super) fn amounts(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter(|(name, _)| is_amount(name))
    }

    /// Whether these name another tenant, folder or job than `parent` has, or a process alone.
    pub(super) fn leave(&self, parent: &Self) -> bool {
        let differs = |name: &str| self.get(name).is_some_and(|it| parent.get(name) != Some(it));
        let is_alone = self.get(SCOPE).map(str::parse) == Some(Ok(Scope::Process));
        let is_new_job = BATCH_JOBS.iter().any(|(_, name)| differs(name));
        // A tenant's name outranks a scope and a batch job.
        PLACES.into_iter().any(differs) || (self.get(TENANT).is_none() && (is_alone || is_new_job))
    }

    /// Such as `slurm-101`.
    pub(super) fn batch_job(&self) -> Option<String> {
        BATCH_JOBS.iter().find_map(|(system, name)| Some(format!("{system}-{}", self.get(name)?)))
    }

    /// Reads what [`fmt::Display`] writes. `None` if a word isn't `NAME=value`.
    pub fn decode(text: &str) -> Option<Self> {
        let unescape = |value: &str| {
            let [(caret, escaped_caret), others @ ..] = ESCAPES;
            let part = |part: &str| {
                others.iter().fold(part.to_owned(), |it, (plain, code)| it.replace(code, plain))
            };
            value.split(escaped_caret).map(part).collect::<Vec<_>>().join(caret)
        };
        let words = text.split(' ').filter(|word| !word.is_empty());
        words.map(|word| word.split_once('=').map(|(name, it)| (name, unescape(it)))).collect()
    }
}

/// `NAME=value` words with spaces between them, and no semicolon.
impl fmt::Display for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            let value =
                ESCAPES.iter().fold(value.clone(), |it, (plain, code)| it.replace(plain, code));
            write!(f, "{}{name}={value}", if index == 0 { "" } else { " " })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_value_reads_back(tenant in "[a^_,; =]{0,8}", dir in "[/^_,; ]{0,8}") {
            let variables = Variables::from_iter([("GPUFRAC_TENANT", tenant), ("GPUFRAC_DIR", dir)]);
            let text = variables.to_string();
            assert!(!text.contains(';'));
            assert_eq!(Variables::decode(&text), Some(variables));
        }
    }
}
