//! One process's membership of one GPU's table.

use crate::error::Error;
use crate::folder::{Folder, file_id};
use crate::layout::Slot;
use crate::live::Live;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grants, Roster, Tenant};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A process's place on a GPU. Its slot is held until the process exits or execs.
pub struct Member {
    pub(crate) folder: Folder,
    pub(crate) gpu: GpuUuid,
    card: Bytes,
    pub(crate) declaration: Declaration,
    /// Only this process's threads take the lock.
    state: Mutex<State>,
}

pub(crate) struct State {
    pub standing: Arc<Standing>,
    /// This process's own figure. The slot gets a copy, and is never read back.
    pub held: Bytes,
    grants: Grants,
    grants_stamp: Option<Stamp>,
}

/// Tells one publication of the grants from the next, even if the inode is reused.
type Stamp = ((u64, u64), i64, i64);

/// The roster as one member sees it, until somebody joins or leaves or the grants change.
pub struct Standing {
    /// Never unmapped, so that a thread still reading a deleted table is safe.
    pub(crate) live: &'static Live,
    pub(crate) slot: usize,
    epoch: u64,
    roster: Roster,
    tenant: usize,
    /// The slots that share [`Roster::ungranted_memory`], if this member is among them.
    pub(crate) ungranted_slots: Vec<usize>,
}

impl Standing {
    fn new(
        live: &'static Live,
        slot: usize,
        member: &Identity,
        grants: &Grants,
        epoch: u64,
    ) -> Self {
        // Our own slot may have been overwritten, so we speak for ourselves.
        let others = live.declarations();
        let others =
            others.iter().filter(|(index, _)| *index != slot).map(|(index, other)| (*index, other));
        let mut processes: Vec<_> = others.chain([(slot, member.declaration)]).collect();
        processes.sort_by_key(|(index, _)| *index);
        let mut roster = Roster::new(member.gpu, member.card, grants, processes);
        let is_ours = |tenant: &Tenant| tenant.members.contains(&slot);
        let tenant = roster.tenants.iter().position(is_ours).unwrap_or_default();
        if grants.leave_out(member.declaration, member.gpu) {
            roster.tenants[tenant].quota = Bytes(0);
        }
        if member.declaration.is_under_mps {
            roster.tenants[tenant].limits = roster.tenants[tenant].limits.unmetered();
        }
        let mut ungranted_slots = Vec::new();
        if roster.ungranted_memory.is_some() && !roster.tenants[tenant].has_granted_memory() {
            let ungranted = roster.tenants.iter().filter(|tenant| !tenant.has_granted_memory());
            ungranted_slots.extend(ungranted.flat_map(|tenant| &tenant.members));
        }
        Self { live, slot, epoch, roster, tenant, ungranted_slots }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The tenant that this process belongs to.
    pub fn tenant(&self) -> &Tenant {
        &self.roster.tenants[self.tenant]
    }

    /// One load. When false, [`Member::standing`] has a newer one.
    pub fn is_current(&self) -> bool {
        self.live.epoch() == self.epoch
    }

    pub(crate) fn own_slot(&self) -> &'static Slot {
        &self.live.layout().slots[self.slot]
    }
}

struct Identity<'a> {
    gpu: GpuUuid,
    card: Bytes,
    declaration: &'a Declaration,
}

fn grants_stamp(folder: &Folder) -> Option<Stamp> {
    let found = std::fs::symlink_metadata(folder.grants_path()).ok()?;
    Some((file_id(&found), found.ctime(), found.ctime_nsec()))
}

impl Member {
    /// Takes a slot on `gpu`, whose memory CUDA reports as `card`. Creates the table if need be.
    pub fn join(
        folder: &Folder,
        gpu: GpuUuid,
        card: Bytes,
        declaration: Declaration,
    ) -> Result<Self, Error> {
        let live = Live::open_or_create(folder, gpu)?;
        // A slot can't be given back, so none is taken while the grants are sure to be refused.
        folder.grants()?;
        let slot = live.claim(&declaration, card, Bytes(0))?;
        let (epoch, grants_stamp) = (live.epoch(), grants_stamp(folder));
        let grants = folder.grants()?.unwrap_or_default();
        let identity = Identity { gpu, card, declaration: &declaration };
        let standing =
            Arc::new(Standing::new(Box::leak(live.into()), slot, &identity, &grants, epoch));
        let state = Mutex::new(State { standing, held: Bytes(0), grants, grants_stamp });
        Ok(Self { folder: folder.clone(), gpu, card, declaration, state })
    }

    pub fn standing(&self) -> Arc<Standing> {
        Arc::clone(&self.current().standing)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, with a standing that is up to date.
    pub(crate) fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        self.refresh(&mut state);
        state
    }

    pub(crate) fn refresh(&self, state: &mut State) {
        if !state.standing.is_current() {
            let (live, slot) = (state.standing.live, state.standing.slot);
            self.rebuild(state, live, slot);
        }
    }

    #[cold]
    fn rebuild(&self, state: &mut State, live: &'static Live, slot: usize) {
        // Read first: a change made while we work then makes the result stale, not wrong.
        let epoch = live.epoch();
        let stamp = grants_stamp(&self.folder);
        if stamp != state.grants_stamp {
            // Grants that are deleted or damaged stay in force: losing them would lift limits.
            if let Ok(Some(grants)) = self.folder.grants() {
                (state.grants, state.grants_stamp) = (grants, stamp);
            }
        }
        let declaration = Declaration { is_present: state.held.0 > 0, ..self.declaration.clone() };
        let identity = Identity { gpu: self.gpu, card: self.card, declaration: &declaration };
        state.standing = Arc::new(Standing::new(live, slot, &identity, &state.grants, epoch));
    }

    /// To be called about once a second. Rejoins a table that was deleted, notices grants that
    /// came unannounced, and checks on one neighbour, so that between them members find every death.
    pub fn upkeep(&self) -> Result<(), Error> {
        let mut state = self.lock();
        let (live, slot) = (state.standing.live, state.standing.slot);
        if !live.is_current() {
            let fresh = Live::open_or_create(&self.folder, self.gpu)?;
            let fresh_slot = fresh.claim(&self.declaration, self.card, state.held)?;
            self.rebuild(&mut state, Box::leak(fresh.into()), fresh_slot);
            live.announce_change();
            return Ok(());
        }
        state.standing.own_slot().held_bytes.store(state.held.0, SeqCst);
        if grants_stamp(&self.folder).is_some_and(|stamp| Some(stamp) != state.grants_stamp) {
            live.announce_change();
        }
        drop(state);
        let slots = live.slots();
        let next = || {
            (slot + 1..slots.len())
                .chain(0..slot.min(slots.len()))
                .find(|&index| slots[index].is_in_use())
        };
        for _ in slots {
            if !next().is_some_and(|neighbour| live.reclaim([neighbour])) {
                break;
            }
        }
        Ok(())
    }

    /// Frees the slots of dead processes now. Returns whether there were any.
    pub fn reclaim_dead(&self) -> bool {
        let live = self.lock().standing.live;
        live.reclaim(0..live.slots().len())
    }
}
