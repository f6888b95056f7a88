//! A process's place in its program: the variables that the program started with, and those of
//! each ancestor that was given other amounts.
//!
//! A child overwrites its parent's variables, and the parent may never use a GPU, or may have
//! exited. So each process carries all the levels above it, in [`TREE`].

use crate::Variables;
use gpufrac_policy::TenantKey;
use std::fmt;

pub const TREE: &str = "GPUFRAC_TREE";

/// Deeper levels take the last one's place, so that a program that calls itself can't make its
/// environment grow without end.
const MAX_LEVELS: usize = 16;

/// A process and its descendants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level {
    pub key: TenantKey,
    /// The user who made it with `gpufrac run`, if one did.
    pub job_owner: Option<u32>,
    pub variables: Variables,
}

/// The outermost level comes first. Empty if nothing asks for a tenant or a limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree(pub Vec<Level>);

impl Level {
    /// Processes with one `seed` and the same variables get the same key.
    pub fn new(seed: u64, variables: Variables) -> Self {
        Self { key: TenantKey::tree(seed, &variables.to_string()), job_owner: None, variables }
    }
}

impl Tree {
    /// Goes down to a child that has `variables`, and returns whether that made a level. `tag` is
    /// what the processes of a new program have in common.
    pub fn descend(&mut self, variables: Variables, pid: u32, tag: impl FnOnce() -> u64) -> bool {
        let seed = match self.0.last() {
            _ if !variables.is_active() => return false,
            Some(parent) => parent.key.0 ^ u64::from(pid),
            None => tag(),
        };
        let level = Level::new(seed, variables);
        if self.is_left_by(&level.variables) {
            self.0.clear();
        }
        self.nest(level)
    }

    /// These levels inside `outer`'s, and true. Or these alone and false, if there is no outer
    /// level, or if they leave it and `is_binding` is false.
    pub fn below(self, mut outer: Self, is_binding: bool) -> (Self, bool) {
        let has_left = self.0.first().is_some_and(|root| outer.is_left_by(&root.variables));
        if outer.0.is_empty() || (has_left && !is_binding) {
            return (self, false);
        }
        self.0.into_iter().for_each(|level| _ = outer.nest(level));
        (outer, true)
    }

    /// Whether a child with these variables has asked to be apart.
    fn is_left_by(&self, variables: &Variables) -> bool {
        self.0.first().is_some_and(|root| variables.leave(&root.variables))
    }

    /// Adds `level` unless it has no amounts, or only those that it inherited. Returns which.
    fn nest(&mut self, level: Level) -> bool {
        let amounts = || level.variables.amounts();
        let is_new = self.0.last().is_none_or(|parent| {
            amounts().next().is_some() && !amounts().eq(parent.variables.amounts())
        });
        if is_new {
            self.0.truncate(MAX_LEVELS - 1);
            self.0.push(level);
        }
        is_new
    }

    /// Reads what [`fmt::Display`] writes.
    pub fn decode(text: &str) -> Option<Self> {
        let level = |text: &str| {
            let (head, variables) = text.split_once(' ')?;
            let (key, owner) = head.split_once('@').map_or((head, None), |it| (it.0, Some(it.1)));
            Some(Level {
                key: TenantKey(u64::from_str_radix(key, 16).ok()?),
                job_owner: owner.map(str::parse).transpose().ok()?,
                variables: Variables::decode(variables)?,
            })
        };
        text.split(';').take(MAX_LEVELS).map(level).collect::<Option<_>>().map(Self)
    }
}

/// Such as `5f0c9a1e77d2b340@1000 GPUFRAC_MEMORY=8GiB;0c11d2e9a3f4b5c6 GPUFRAC_MEMORY=2GiB`.
impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Level { key, job_owner, variables }) in self.0.iter().enumerate() {
            let owner = job_owner.map(|uid| format!("@{uid}")).unwrap_or_default();
            write!(f, "{}{:016x}{owner} {variables}", if index == 0 { "" } else { ";" }, key.0)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The memory of each level, after going down through processes with these variables.
    fn descend(processes: &[&str]) -> Vec<String> {
        let mut tree = Tree::default();
        for (pid, words) in (1..).zip(processes) {
            let words: Vec<_> =
                words.split_whitespace().map(|it| format!("GPUFRAC_{it}")).collect();
            tree.descend(Variables::decode(&words.join(" ")).unwrap(), pid, || 7);
            if !tree.0.is_empty() {
                assert_eq!(Tree::decode(&tree.to_string()).as_ref(), Some(&tree));
            }
        }
        tree.0.iter().map(|it| it.variables.get("GPUFRAC_MEMORY").unwrap_or("-").into()).collect()
    }

    #[test]
    fn only_other_amounts_make_a_level() {
        assert_eq!(descend(&["", "DIR=/a"]), [""; 0]);
        assert_eq!(descend(&["", "MEMORY=8G", "MEMORY=8G", "", "MEMORY=8G"]), ["8G"]);
        assert_eq!(descend(&["MEMORY=8G TENANT=a", "MEMORY=2G", "MEMORY=9G"]), ["8G", "2G", "9G"]);
    }

    #[test]
    fn another_tenant_folder_or_scope_starts_afresh() {
        for place in ["TENANT=b", "DIR=/b", "SCOPE=process"] {
            assert_eq!(descend(&["MEMORY=8G TENANT=a", &format!("MEMORY=9G {place}")]), ["9G"]);
        }
    }

    #[test]
    fn a_scope_takes_no_process_out_of_a_named_tenant() {
        let child = "MEMORY=2G TENANT=a SCOPE=process";
        assert_eq!(descend(&["MEMORY=8G TENANT=a", child]), ["8G", "2G"]);
    }

    #[test]
    fn a_program_that_calls_itself_keeps_its_outer_limits_and_its_last() {
        let processes: Vec<_> = (1..=100).map(|size| format!("MEMORY={size}G")).collect();
        let levels = descend(&processes.iter().map(String::as_str).collect::<Vec<_>>());
        assert_eq!((levels.len(), &*levels[0], &*levels[MAX_LEVELS - 1]), (16, "1G", "100G"));
    }
}
