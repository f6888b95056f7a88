//! Every constant that the scheduler has.

use crate::{MICROSECOND, MILLISECOND, Ns};

/// The times were measured on an H100 with driver 580. The tests run this tuning against drivers
/// whose slices are from 1 to 4 ms, and whose switches are from 25 to 200 µs.
pub const TUNING: Tuning = Tuning::new(2090 * MICROSECOND, 150 * MICROSECOND);

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How long the driver lets a context run while another is waiting.
    pub slice_ns: Ns,
    /// What changing contexts costs the GPU.
    pub switch_ns: Ns,
    /// What letting another context in costs: a switch there and one back. A shorter pause, copy
    /// or delay is not worth acting on, and probes this far apart miss none.
    pub preemption_ns: Ns,
    /// A queue this long doesn't come from waiting out a neighbour's slice. It is also the depth
    /// of a queue on borrowed time, which is enough to keep the GPU fed.
    pub backlog_ns: Ns,
    /// The shortest quantum. A hand-over then costs about 3%.
    pub min_quantum_ns: Ns,
    /// Every contender gets the lease in about this long, so over any stretch of time a share is
    /// out by at most this much.
    pub round_ns: Ns,
    /// What a holder that is stopped or killed costs the others.
    pub lease_ns: Ns,
    /// How much of its share a tenant saves up by idling, and the longest burst.
    pub credit_ns: Ns,
    /// The longest queue, and so the longest that a newcomer waits for its share.
    pub max_depth_ns: Ns,
    /// Limits are refilled this often, on the shared clock, so that a job's ranks resume together.
    pub period_ns: Ns,
    /// The depth of a queue beside a high-priority tenant, which waits for it to run out.
    pub urgent_depth_ns: Ns,
    /// How long a launch waits behind a late one of the same kernel before it may be what that awaits.
    pub repeat_timeout_ns: Ns,
    /// The predicted work between two timed launches, while no share or limit depends on it.
    pub relaxed_run_ns: Ns,
    /// How often the end of a quantum's last kernel is looked for.
    pub drain_poll_ns: Ns,
    /// The GPU time that a limited tenant can save up. With a run and an overdraft it makes 50 ms.
    pub limit_burst_ns: Ns,
    /// How far a launch that a stuck rank is waiting for may go past a limit.
    pub overdraft_ns: Ns,
    /// The part of a share that is reserved. The rest pays for hand-overs and events.
    pub reserved: f64,
    /// What a timed event takes in its stream.
    pub event_ns: Ns,
    /// What a launch takes on the host.
    pub launch_ns: Ns,
    /// Events take places in the driver's queue, and a program may need those to unstick itself.
    pub max_events: usize,
    /// How many streams one step looks at, so that thousands cost no more than a few.
    pub max_polled_streams: usize,
    /// Past this many estimates, they are dropped and learnt again.
    pub max_kernels: usize,
    /// An estimate follows about this many of the latest samples.
    pub samples_kept: u8,
}

impl Tuning {
    pub const fn new(slice_ns: Ns, switch_ns: Ns) -> Self {
        let round_ns = 48 * slice_ns;
        Self {
            slice_ns,
            switch_ns,
            preemption_ns: 2 * switch_ns,
            backlog_ns: 2 * slice_ns,
            min_quantum_ns: 3 * slice_ns,
            round_ns,
            lease_ns: round_ns / 2,
            credit_ns: round_ns * 5 / 2,
            max_depth_ns: 2 * round_ns,
            period_ns: round_ns / 4,
            urgent_depth_ns: slice_ns / 5,
            repeat_timeout_ns: 25 * round_ns,
            relaxed_run_ns: 8 * slice_ns,
            drain_poll_ns: switch_ns / 3,
            limit_burst_ns: 35 * MILLISECOND,
            overdraft_ns: 10 * MILLISECOND,
            reserved: 0.985,
            event_ns: 2 * MICROSECOND,
            launch_ns: 4096,
            max_events: 64,
            max_polled_streams: 16,
            max_kernels: 32_768,
            samples_kept: 32,
        }
    }

    /// The longest that work waits for the GPU while `crowd` other contexts have work.
    pub(crate) const fn slice_wait_ns(&self, crowd: i64) -> Ns {
        crowd * (self.slice_ns + self.preemption_ns)
    }
}
