//! One process's membership of one GPU's table.

use crate::clock::now_ms;
use crate::counters::Raised;
use crate::error::Error;
use crate::folder::{Folder, file_id};
use crate::grants::{DAEMON_GRANTS, SLURM_GRANTS};
use crate::live::Live;
use crate::mapping::pid_namespace;
use crate::refusal::Refusal;
use crate::roster_snapshot::RosterSnapshot;
use crate::slot::OwnProcess;
use gpufrac_policy::swap::Status;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grants, TenantKey};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A process's place on a GPU. Its slot is held until the process exits or execs.
pub struct Member {
    pub(crate) folder: Folder,
    pub(crate) process: OwnProcess,
    /// Only this process's threads take the lock.
    state: Mutex<State>,
}

pub(crate) struct State {
    pub snapshot: Arc<RosterSnapshot>,
    /// This process's own figure. The slot gets a copy, and is never read back.
    pub held: Bytes,
    /// What the others were claiming when they were last waited for in vain.
    pub stalled_claims: Option<Bytes>,
    /// The account that its scheduler was given, and for which tenant.
    pub account: Option<(usize, TenantKey)>,
    /// The living slot that its scan of the table for dead processes has reached.
    pub scan_cursor: usize,
    pub grants: Grants,
    /// `None` until it first takes part in swapping. As with `held`, the slot gets a copy.
    pub swap: Option<Status>,
    pub last_refusal: Option<Refusal>,
    pub raised: Option<Raised>,
    grants_stamp: Stamp,
}

/// Tells one publication of the grants from the next, even if the inode is reused.
type Stamp = [Option<((u64, u64), i64, i64)>; 2];

fn grants_stamp(folder: &Folder) -> Stamp {
    [DAEMON_GRANTS, SLURM_GRANTS].map(|file| {
        let found = std::fs::symlink_metadata(folder.path().join(file)).ok()?;
        Some((file_id(&found), found.ctime(), found.ctime_nsec()))
    })
}

/// Grants that are deleted stay in force, since losing them would lift limits.
fn is_news(stamp: Stamp, read: Stamp) -> bool {
    stamp.iter().zip(read).any(|(now, read)| now.is_some() && *now != read)
}

impl Member {
    /// Takes a slot on `gpu`, whose memory CUDA reports as `card`. Creates the table if need be.
    pub fn join(
        folder: &Folder,
        gpu: GpuUuid,
        card: Bytes,
        declaration: Declaration,
    ) -> Result<Self, Error> {
        let (process, held) =
            (OwnProcess { gpu, card, declaration, pid_namespace: pid_namespace() }, Bytes(0));
        let live = Live::open_or_create(folder, gpu)?;
        // A slot can't be given back, so none is taken while the grants are sure to be refused.
        folder.check_grants()?;
        let slot = live.claim(&process, held)?;
        let (epoch, grants_stamp) = (live.epoch(), grants_stamp(folder));
        let grants = folder.grants_concerning(gpu, &process.declaration)?.unwrap_or_default();
        let snapshot =
            RosterSnapshot::new(Box::leak(live.into()), slot, &process, held, &grants, epoch);
        let state = Mutex::new(State {
            snapshot: Arc::new(snapshot),
            held,
            stalled_claims: None,
            account: None,
            scan_cursor: slot,
            grants,
            swap: None,
            last_refusal: None,
            raised: None,
            grants_stamp,
        });
        Ok(Self { folder: folder.clone(), process, state })
    }

    /// What it joined with.
    pub fn declaration(&self) -> &Declaration {
        &self.process.declaration
    }

    pub fn roster_snapshot(&self) -> Arc<RosterSnapshot> {
        Arc::clone(&self.current().snapshot)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn live(&self) -> &'static Live {
        self.lock().snapshot.live
    }

    /// The state, with a roster that is up to date.
    pub(crate) fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        self.refresh(&mut state);
        state
    }

    pub(crate) fn refresh(&self, state: &mut State) {
        if !state.snapshot.is_current() {
            let (live, slot) = (state.snapshot.live, state.snapshot.slot);
            self.rebuild(state, live, slot);
        }
    }

    #[cold]
    pub(crate) fn rebuild(&self, state: &mut State, live: &'static Live, slot: usize) {
        // Read first: a change made while we work then makes the result stale, not wrong.
        let epoch = live.epoch();
        let stamp = grants_stamp(&self.folder);
        if is_news(stamp, state.grants_stamp) {
            // Damaged grants change nothing either.
            let OwnProcess { gpu, declaration, .. } = &self.process;
            if let Ok(Some(grants)) = self.folder.grants_concerning(*gpu, declaration) {
                (state.grants, state.grants_stamp) = (grants, stamp);
            }
        }
        let (process, grants) = (&self.process, &state.grants);
        state.snapshot = RosterSnapshot::new(live, slot, process, state.held, grants, epoch).into();
    }

    pub(crate) fn has_unread_grants(&self, state: &State) -> bool {
        is_news(grants_stamp(&self.folder), state.grants_stamp)
    }

    /// Frees the slots of dead processes now. Returns whether there were any.
    pub fn reclaim_dead(&self) -> bool {
        let live = self.lock().snapshot.live;
        live.reclaim(0..live.slots().len())
    }

    /// What the last context that anyone measured on this GPU cost, or 0. It may be garbage.
    pub fn usual_context(&self) -> Bytes {
        Bytes(self.lock().snapshot.live.layout().header.context_bytes.load(Relaxed))
    }

    pub fn note_context(&self, cost: Bytes) {
        self.lock().snapshot.live.layout().header.context_bytes.store(cost.0, Relaxed);
    }

    /// What every process in the table has on the card, whatever its tenant.
    pub fn held_by_all(&self) -> Bytes {
        let slots = self.lock().snapshot.live.slots().iter().filter(|slot| slot.is_in_use());
        let now = now_ms();
        slots.map(|slot| slot.swap_status(now).0.on_card(Bytes(slot.held_bytes.load(SeqCst)))).sum()
    }

    /// The PID of every process in the table, or `None` for one in another PID namespace.
    pub fn pids(&self) -> Vec<Option<u32>> {
        let slots = self.lock().snapshot.live.slots().iter().enumerate();
        slots.filter(|(_, slot)| slot.is_in_use()).map(|(member, _)| self.pid_of(member)).collect()
    }

    /// The PID of `member`, if that means the same process here.
    pub fn pid_of(&self, member: usize) -> Option<u32> {
        let slot = self.lock().snapshot.live.slots().get(member)?;
        let is_comparable = slot.pid_namespace.load(Relaxed) == self.process.pid_namespace;
        slot.pid.load(Relaxed).try_into().ok().filter(|_| is_comparable)
    }
}
