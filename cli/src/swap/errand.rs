//! Asking processes to swap, and following each until it has answered.

use anyhow::Result;
use gpufrac_policy::swap::{Obstacle, Residence};
use gpufrac_policy::{Bytes, GpuUuid};
use gpufrac_table::{Folder, ProcessSnapshot, SwapRequest};
use std::time::Duration;

const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    AlreadyThere,
    Swapped,
    /// It was swapped, and was on its way back by the time that was seen.
    CameBack,
    Ended,
    Obstacle(Obstacle),
    Stopped,
    /// Another command took the request back, or asked the opposite.
    Overruled,
    TimedOut,
}

/// One process on one GPU.
pub struct Errand {
    pub gpu: GpuUuid,
    pub pid: u32,
    member: usize,
    pub held: Bytes,
    /// Whether it was waiting for room when it was last seen.
    pub is_waiting: bool,
    /// Its tenant's count of such swaps when it was asked, once it has been.
    asked_at: Option<u64>,
    outcome: Option<Outcome>,
}

impl Errand {
    pub fn new(gpu: GpuUuid, &ProcessSnapshot { pid, member, held, .. }: &ProcessSnapshot) -> Self {
        Self { gpu, pid, member, held, is_waiting: false, asked_at: None, outcome: None }
    }

    pub fn outcome(&self) -> Outcome {
        self.outcome.unwrap_or(Outcome::TimedOut)
    }

    /// The process as it is now, and its tenant's count of swaps that `way`.
    fn look(&self, folder: &Folder, way: SwapRequest) -> Result<Option<(ProcessSnapshot, u64)>> {
        let table = folder.snapshot(self.gpu, None, &folder.grants()?.unwrap_or_default(), None)?;
        let is_ours = |it: &ProcessSnapshot| (it.member, it.pid) == (self.member, self.pid);
        Ok(table.tenants.into_iter().find_map(|entry| {
            let totals = table.accounts.get(&entry.tenant.key).copied().unwrap_or_default();
            let swaps = if way == SwapRequest::Out { totals.swap_outs } else { totals.swap_ins };
            Some((entry.processes.into_iter().find(is_ours)?, swaps))
        }))
    }

    fn advance(&mut self, folder: &Folder, way: SwapRequest) -> Result<Option<Outcome>> {
        let Some((process, swaps)) = self.look(folder, way)? else {
            return Ok(Some(Outcome::Ended));
        };
        let status = process.swap;
        (self.held, self.is_waiting) = (process.held, status.lacks_room());
        let is_there = match way {
            SwapRequest::Out => status.residence == Residence::SwappedOut,
            SwapRequest::In => matches!(status.residence, Residence::Resident | Residence::OnTrial),
        };
        // Such a process may have no thread that listens. Any other obstacle is worth a new try.
        let is_deaf =
            matches!(status.obstacle, Some(Obstacle::StartedFixed | Obstacle::SeveralGpus));
        let is_pending = process.swap_request == Some(way);
        Ok(match self.asked_at {
            _ if status.obstacle == Some(Obstacle::Lost) => Some(Outcome::Obstacle(Obstacle::Lost)),
            None if is_there || process.held.0 == 0 => Some(Outcome::AlreadyThere),
            Some(_) if is_there && !is_pending => Some(Outcome::Swapped),
            Some(before) if !is_pending => Some(match status.obstacle {
                Some(obstacle) => Outcome::Obstacle(obstacle),
                None if swaps > before => Outcome::CameBack,
                None => Outcome::Overruled,
            }),
            _ if is_deaf && way == SwapRequest::Out => status.obstacle.map(Outcome::Obstacle),
            _ if !process.is_responsive => Some(Outcome::Stopped),
            Some(_) => None,
            None => {
                folder.request_swap(self.gpu, self.member, Some(way))?;
                self.asked_at = Some(swaps);
                None
            }
        })
    }

    fn take_back(&self, folder: &Folder, way: SwapRequest) -> Result<()> {
        if self.look(folder, way)?.is_some_and(|(it, _)| it.swap_request == Some(way)) {
            folder.request_swap(self.gpu, self.member, None)?;
        }
        Ok(())
    }
}

/// Gives every errand its outcome. `wait` sleeps between looks, and says whether to go on. However
/// it ends, no request is left in the table.
pub fn carry_out(
    folder: &Folder,
    way: SwapRequest,
    errands: &mut [Errand],
    mut wait: impl FnMut(&[Errand], Duration) -> Result<bool>,
) -> Result<()> {
    let mut follow = || loop {
        for errand in errands.iter_mut().filter(|it| it.outcome.is_none()) {
            errand.outcome = errand.advance(folder, way)?;
        }
        if errands.iter().all(|it| it.outcome.is_some()) || !wait(errands, POLL)? {
            return Ok(());
        }
    };
    let followed = follow();
    let asked = errands.iter().filter(|it| it.asked_at.is_some());
    asked.map(|errand| errand.take_back(folder, way)).fold(followed, Result::and)
}
