//! What the hooks know, in one file of the table's folder. It ends with the machine, as the jobs do.

use crate::{Allocation, Node, steps};
use anyhow::{Context, Result, ensure};
use gpufrac_host::files::move_foreign;
use gpufrac_table::{Folder, SLURM_GRANTS, open_file, replace_file};
use rustix::fs::{FlockOperation, OFlags, flock};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

const STATE_FILE: &str = "slurm.json";
const LOCK_FILE: &str = "slurm.lock";
/// Jobs outlast an upgrade, so fields may only be added.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// `None` until a prolog has read it.
    pub node: Option<Node>,
    pub allocations: Vec<Allocation>,
    /// Why the last prolog of a job with GPUs failed, if it did.
    pub fault: Option<String>,
}

impl State {
    /// Empty unless root or the folder's owner wrote it.
    pub fn read(folder: &Folder) -> Result<Self> {
        let path = folder.path().join(STATE_FILE);
        let is_trusted = path.symlink_metadata().is_ok_and(|found| folder.may_grant(found.uid()));
        let read = || -> Result<Self> {
            let state: Self = serde_json::from_str(&io::read_to_string(open_file(&path, false)?)?)?;
            ensure!(state.version == VERSION, "it is of version {}", state.version);
            Ok(state)
        };
        if is_trusted && folder.is_shared() {
            read().with_context(|| format!("cannot read {path:?}"))
        } else {
            Ok(Self::default())
        }
    }

    /// Stores what `change` does, and puts it in force. Hooks that run at once take turns.
    pub fn change(folder: &Folder, change: impl FnOnce(&mut Self)) -> Result<()> {
        move_foreign(folder, &[LOCK_FILE, STATE_FILE, SLURM_GRANTS])?;
        let unwritable = || format!("cannot write in {:?}", folder.path());
        // Closed to others, who could otherwise hold the lock.
        let mut options = File::options();
        options.create(true).append(true).mode(0o600);
        options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed());
        let lock = options.open(folder.path().join(LOCK_FILE)).with_context(unwritable)?;
        ensure!(folder.may_grant(lock.metadata()?.uid()), "another user has made {LOCK_FILE}");
        flock(&lock, FlockOperation::LockExclusive)?;

        let mut state = Self { version: VERSION, ..Self::read(folder)? };
        change(&mut state);
        // The grants come first: a task starts once its job is in the state.
        folder
            .publish_allocations(state.allocations.iter().flat_map(Allocation::grants).collect())?;
        replace_file(&folder.path().join(STATE_FILE), &serde_json::to_vec(&state)?)
            .with_context(unwritable)
    }

    pub fn allocation(&self, job: u32) -> Option<&Allocation> {
        self.allocations.iter().find(|it| it.job == job)
    }

    /// The id of the job that the caller is in, given its `SLURM_JOB_ID`. In every component of a
    /// heterogeneous job, that variable has the first one's id.
    pub fn own_job(&self, named: u32) -> u32 {
        let component = self.allocations.iter().find(|it| it.leader == Some(named));
        component.map_or(named, |any| steps::enclosing_job().unwrap_or(any.job))
    }

    /// Whether Slurm has handed out this GPU, or may.
    pub fn manages(&self, gpu: &str) -> bool {
        self.node.iter().flat_map(|node| &node.devices).any(|it| it.gpu.as_deref() == Ok(gpu))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Part;
    use gpufrac_policy::{Bytes, Grant, Grants, Limits};

    fn allocation(job: u32) -> Allocation {
        let gpu = "GPU-01010101-0101-0101-0101-010101010101".into();
        let parts = vec![Part { gpu, shards: Some(3), of: 10 }];
        Allocation {
            job,
            leader: None,
            uid: 7,
            account: None,
            since_ms: 0,
            is_ceiling: false,
            parts,
        }
    }

    #[test]
    fn hooks_that_run_at_once_lose_no_job() {
        let dir = tempfile::tempdir().unwrap();
        let folder = &Folder::locate(Some(dir.path()));
        std::thread::scope(|scope| {
            for job in 0..32 {
                let add = move |state: &mut State| state.allocations.push(allocation(job));
                scope.spawn(move || State::change(folder, add).unwrap());
            }
        });
        assert_eq!(State::read(folder).unwrap().allocations.len(), 32);
        assert_eq!(folder.grants().unwrap().unwrap().entries.len(), 32);
    }

    #[test]
    fn an_allocation_stands_beside_the_daemons_grants_and_hides_one_of_its_name() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::locate(Some(dir.path()));
        State::change(&folder, |state| state.allocations.push(allocation(1))).unwrap();
        let [first, second] = [1, 2].map(|job| allocation(job).grants().next().unwrap());
        let entries = vec![Grant { limits: Limits::default(), ..first.clone() }, second.clone()];
        folder.publish_grants(&Grants { entries, ..Grants::default() }).unwrap();
        assert_eq!(first.limits.fixed_quota(Bytes(1000)), Some(Bytes(300)));
        assert_eq!(folder.grants().unwrap().unwrap().entries, [second, first]);
    }
}
