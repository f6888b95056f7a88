//! What one process writes about itself, and how the others read it.

use crate::atomic::{AtomicU64, fence};
use crate::encoding::{decode_limits, decode_name, encode_limits, encode_name};
use crate::layout::Slot;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Limits, Subtenant, TenantKey};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

/// All that a process knows of itself on one GPU, so that it never has to read its slot back.
pub(crate) struct OwnProcess {
    pub gpu: GpuUuid,
    pub card: Bytes,
    pub declaration: Declaration,
    pub pid_namespace: u64,
}

/// Makes `word` hold `value`. Returns whether it held anything else.
pub(crate) fn restore(word: &AtomicU64, value: u64) -> bool {
    let is_wrong = word.load(SeqCst) != value;
    if is_wrong {
        word.store(value, SeqCst);
    }
    is_wrong
}

impl Slot {
    pub(crate) fn is_in_use(&self) -> bool {
        self.state.load(SeqCst) % 2 == 1
    }

    /// What it holds, and how much more it is claiming.
    pub(crate) fn held_and_claimed(&self) -> (Bytes, Bytes) {
        // The owner raises `held` before it clears `goal`, so this order misses nothing.
        let goal = Bytes(self.goal_bytes.load(SeqCst));
        let held = Bytes(self.held_bytes.load(SeqCst));
        (held, goal.saturating_sub(held))
    }

    /// `None` if the slot is free, or changed hands while it was read.
    pub(crate) fn declaration(&self) -> Option<Declaration> {
        let state = Some(self.state.load(SeqCst)).filter(|state| state % 2 == 1)?;
        let fallback =
            |index| self.fallback.get(index).map_or(0, |word: &AtomicU64| word.load(Relaxed));
        let keys =
            self.subtenants.iter().map(|word| word.load(Relaxed)).take_while(|&key| key != 0);
        let subtenant = |key| Subtenant { key: TenantKey(key), limits: Limits::default() };
        let declaration = Declaration {
            key: TenantKey(self.key.load(Relaxed)),
            name: decode_name(self.name.each_ref().map(|word| word.load(Relaxed))),
            is_named: self.is_named.load(Relaxed) != 0,
            owner_uid: self.owner_uid.load(Relaxed).try_into().unwrap_or(u32::MAX),
            pid: self.pid.load(Relaxed).try_into().unwrap_or_default(),
            limits: decode_limits(self.limits.each_ref().map(|word| word.load(Relaxed))),
            fallback: decode_limits(std::array::from_fn(fallback)),
            subtenants: keys.map(subtenant).collect(),
            is_present: self.held_bytes.load(SeqCst) > 0,
            is_under_mps: self.is_under_mps.load(Relaxed) != 0,
        };
        fence(Acquire);
        (self.state.load(Relaxed) == state).then_some(declaration)
    }

    /// The caller holds the slot's lock. Readers pass the slot over until the last store.
    pub(crate) fn occupy(&self, process: &OwnProcess, held: Bytes) {
        let vacant = (self.state.load(SeqCst) | 1).wrapping_add(1);
        self.state.store(vacant, SeqCst);
        self.hand_over_peak(process.declaration.key);
        for word in [&self.refusals, &self.swap_state, &self.swap_times, &self.swap_queue] {
            restore(word, 0);
        }
        self.describe(process, held);
        self.state.store(vacant + 1, SeqCst);
    }

    /// For its owner, between claims. Returns whether anything had been overwritten.
    pub(crate) fn repair(&self, process: &OwnProcess, held: Bytes) -> bool {
        self.describe(process, held) | restore(&self.state, self.state.load(SeqCst) | 1)
    }

    /// Returns whether the slot said anything else.
    fn describe(&self, process: &OwnProcess, held: Bytes) -> bool {
        let OwnProcess { declaration, pid_namespace, .. } = process;
        let fields = [
            (&self.held_bytes, held.0),
            (&self.goal_bytes, 0),
            (&self.key, declaration.key.0),
            (&self.is_named, declaration.is_named.into()),
            (&self.owner_uid, declaration.owner_uid.into()),
            (&self.pid, declaration.pid.into()),
            (&self.is_under_mps, declaration.is_under_mps.into()),
            (&self.pid_namespace, *pid_namespace),
        ];
        let limits = self.limits.iter().zip(encode_limits(&declaration.limits));
        let name = self.name.iter().zip(encode_name(&declaration.name));
        let fallback = self.fallback.iter().zip(encode_limits(&declaration.fallback));
        let keys = declaration.subtenants.iter().map(|it| it.key.0).chain(std::iter::repeat(0));
        let nesting = fallback.chain(self.subtenants.iter().zip(keys));
        let mut was_wrong = false;
        for (word, value) in fields.into_iter().chain(limits).chain(name).chain(nesting) {
            was_wrong |= restore(word, value);
        }
        was_wrong
    }
}
