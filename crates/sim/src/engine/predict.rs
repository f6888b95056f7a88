//! How long a waiter can sleep without oversleeping.
//!
//! Each answer is a lower bound that counts only work already submitted. More work can only delay
//! a fence, with three exceptions that wake the sleepers: an opened gate, a new rendezvous kernel
//! and a closed context.

use super::{Engine, Fence, Head, NEVER, Stage, places_after};
use crate::Timing;

/// How many waits on other queues are followed before settling for a looser bound.
const MAX_HOPS: u32 = 4;

impl Engine {
    /// The earliest time at which `fence` can be reached, or [`NEVER`] if that is up to a host.
    pub fn earliest_ns(&self, fence: Fence, timing: &Timing) -> u64 {
        self.bound_ns(fence, MAX_HOPS, timing)
    }

    fn bound_ns(&self, fence: Fence, hops: u32, timing: &Timing) -> u64 {
        let Some(head) = self.head(fence.queue).filter(|_| !self.is_reached(fence)) else {
            return self.now_ns();
        };
        let work_ns = self.slot(fence).work_end_ns.get().saturating_sub(head.queue.worked_ns.get());
        self.resume_ns(&head, hops, timing).saturating_add(work_ns).max(self.next_change_ns())
    }

    /// The earliest time at which a queue can next be given GPU time, or pass a command.
    fn resume_ns(&self, head: &Head, hops: u32, timing: &Timing) -> u64 {
        let resume_ns = match head.stage {
            Stage::Wait(_) | Stage::Spinning { .. } if hops == 0 => self.next_change_ns(),
            Stage::Wait(fence) => self.bound_ns(fence, hops - 1, timing),
            Stage::Spinning { .. } => self.next_arrival_ns(timing),
            Stage::Gate if head.queue.opened.get() < head.fence.seq => NEVER,
            Stage::Gate => self.now_ns(),
            Stage::Copy { ns, .. } => head.slot.time_ns.get() + ns,
            Stage::Copying { end_ns, .. } => end_ns,
            _ => self.turn_ns(head, timing),
        };
        resume_ns.max(head.slot.time_ns.get())
    }

    /// The earliest time at which any rendezvous kernel can start.
    fn next_arrival_ns(&self, timing: &Timing) -> u64 {
        let arrivals = self.heads().map(|head| match head.stage {
            Stage::Arriving { .. } => self.resume_ns(&head, 0, timing),
            // A spinning queue moves only after some other arrival.
            Stage::Spinning { .. } => NEVER,
            _ if head.queue.last_rendezvous.get() > head.fence.seq => {
                self.bound_ns(head.fence, 0, timing)
            }
            _ => NEVER,
        });
        arrivals.min().unwrap_or(NEVER)
    }

    /// The earliest time at which a queue's context can be running.
    fn turn_ns(&self, head: &Head, timing: &Timing) -> u64 {
        let (gpu, now_ns) = (&self.gpus[head.gpu], self.now_ns());
        let Some(holder) = gpu.holder.link() else { return now_ns };
        let start_ns = now_ns.max(gpu.switch_end_ns.get());
        if holder == head.context {
            return start_ns;
        }
        let place = |context| places_after(Some(holder), context);
        let mut ahead: Vec<(usize, u64)> = self
            .heads()
            .filter(|other| other.gpu == head.gpu && Self::wants_gpu(other, now_ns))
            .filter(|other| other.context == holder || place(other.context) < place(head.context))
            .map(|other| (other.context, certain_work_ns(&other)))
            .collect();
        // Queues of one context overlap, so only its longest counts.
        ahead.sort_unstable_by(|a, b| b.cmp(a));
        ahead.dedup_by_key(|(context, _)| *context);
        let turns = ahead.into_iter().map(|(context, work_ns)| {
            let slice_ns = if context == holder {
                gpu.slice_end_ns.get().saturating_sub(start_ns)
            } else {
                timing.time_slice_ns
            };
            work_ns.min(slice_ns) + timing.context_switch_ns
        });
        start_ns + turns.sum::<u64>()
    }
}

/// GPU time that a queue is sure to use without a pause.
fn certain_work_ns(head: &Head) -> u64 {
    let stalls = head.queue.last_stall.get() > head.fence.seq;
    let end_ns = if stalls { &head.slot.work_end_ns } else { &head.queue.work_end_ns };
    end_ns.get().saturating_sub(head.queue.worked_ns.get())
}
