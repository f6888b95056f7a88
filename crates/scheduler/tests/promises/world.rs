//! Processes on a modelled machine, on a virtual clock.

use crate::driver::*;
use crate::program::{Call, Program};
use crate::shim::{LATE_NS, Shim};
use crate::table::{MAX_SLOTS, Roster, Table};
use gpufrac_scheduler::*;
use std::collections::VecDeque;

pub const START: Ns = 1000 * SECOND;

/// A process as it is to be started.
#[derive(Clone, Debug)]
pub struct Job {
    pub tenant: usize,
    /// `None` for one with no shim, or with compute `off`.
    pub entitlement: Option<Entitlement>,
    pub program: Program,
    pub gpu: usize,
    /// Its subtenant's entitlement, inside its tenant's.
    pub nested: Option<Entitlement>,
    /// The same for the two ranks that meet in collectives. It also seeds the program.
    pub id: usize,
    pub arrives_ns: Ns,
}

pub struct Process {
    pub job: Job,
    pub shim: Option<Shim>,
    streams: Vec<usize>,
    events: Vec<Option<Place>>,
    pub longest_kernel_ns: Ns,
    pub is_stopped: bool,
}

enum Doing {
    Nothing,
    Computing {
        since: Ns,
    },
    /// A launch is waiting for the scheduler.
    Held(Launch),
    /// It is in the driver, and the events around it are yet to be reported.
    Launching(Launch, Submission),
    /// Until a place is reached. It is a hooked wait if it has a beginning.
    Waiting(Place, Option<Ns>),
}

pub struct Thread {
    process: usize,
    index: usize,
    calls: VecDeque<Call>,
    random: fastrand::Rng,
    steps: u64,
    doing: Doing,
    /// How many calls it has made, and when it made each if that is being kept.
    pub calls_made: usize,
    pub call_times: Option<Vec<Ns>>,
}

pub struct World {
    pub machine: Machine,
    pub tables: [Table; 2],
    /// A process's index is also its CUDA context and its slot.
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    /// When each thread goes on, and then when each process's helper does.
    alarms: Vec<Ns>,
    blocked: Vec<(usize, Place)>,
}

fn roster(jobs: &[Job], slot: usize) -> Option<Roster> {
    let peer = |slot: usize| {
        Some(Peer { slot, tenant: jobs[slot].tenant, entitlement: jobs[slot].entitlement? })
    };
    let (me, gpu) = (peer(slot)?, jobs[slot].gpu);
    let others = (0..jobs.len()).filter(|&other| other != slot).filter_map(peer);
    let (mut peers, elsewhere): (Vec<_>, Vec<_>) = others.partition(|it| jobs[it.slot].gpu == gpu);
    peers.sort_by_key(|peer| peer.tenant);
    let rank = if gpu == 0 { Relation::LaterRank } else { Relation::EarlierRank };
    let relation =
        |peer: &Peer| if peer.tenant == me.tenant { rank } else { Relation::OtherTenant };
    let ranks = elsewhere.iter().map(|it| (it.slot, relation(it))).collect();
    let subtenant = |entitlement| Peer { slot: MAX_SLOTS + slot, entitlement, ..me };
    let subtenants = jobs[slot].nested.map(subtenant).into_iter().collect();
    let tenants = jobs.iter().map(|job| job.tenant).collect();
    Some(Roster { gpu, me, peers, subtenants, tenants, ranks })
}

impl World {
    pub fn new(hardware: Hardware, jobs: &[Job]) -> Self {
        let mut machine = Machine::new(hardware, START);
        let (mut processes, mut threads, mut alarms) = (Vec::new(), Vec::new(), Vec::new());
        for (process, job) in jobs.iter().enumerate() {
            let context = machine.add_context(job.gpu);
            let streams: Vec<_> =
                (0..job.program.streams()).map(|_| machine.add_stream(context)).collect();
            let shim =
                roster(jobs, process).map(|it| Shim::new(&mut machine, context, &streams, it));
            for index in 0..job.program.threads() {
                alarms.push(START + job.arrives_ns);
                threads.push(Thread {
                    process,
                    index,
                    calls: VecDeque::new(),
                    random: fastrand::Rng::with_seed(
                        (job.id * 1000 + job.gpu * 100 + index) as u64,
                    ),
                    steps: 0,
                    doing: Doing::Nothing,
                    calls_made: 0,
                    call_times: None,
                });
            }
            let (job, events) = (job.clone(), Vec::new());
            processes.push(Process {
                job,
                shim,
                streams,
                events,
                longest_kernel_ns: 0,
                is_stopped: false,
            });
        }
        alarms.extend(jobs.iter().map(|_| NEVER));
        Self {
            machine,
            tables: Default::default(),
            processes,
            threads,
            alarms,
            blocked: Vec::new(),
        }
    }

    pub fn first_thread(&self, process: usize) -> usize {
        self.threads.iter().position(|thread| thread.process == process).unwrap()
    }

    /// For how long a thread has been computing on the host.
    pub fn computing_ns(&self, thread: usize) -> Ns {
        match self.threads[thread].doing {
            Doing::Computing { since } => self.machine.now - since,
            _ => 0,
        }
    }

    /// Stops a process where it is, or lets it go on. Its work on the GPU carries on.
    pub fn set_stopped(&mut self, process: usize, is_stopped: bool) {
        self.processes[process].is_stopped = is_stopped;
        let threads = self.threads.iter().map(|thread| thread.process);
        for (alarm, owner) in self.alarms.iter_mut().zip(threads.chain(0..)) {
            if owner == process && !is_stopped {
                *alarm = self.machine.now;
            }
        }
    }

    pub fn kill(&mut self, process: usize) {
        self.set_stopped(process, true);
        self.machine.close(process);
        for shim in self.processes.iter_mut().filter_map(|other| other.shim.as_mut()) {
            shim.roster.peers.retain(|peer| peer.slot != process);
        }
    }

    pub fn run_for(&mut self, ns: Ns) {
        let end = self.machine.now + ns;
        loop {
            let (mut first, mut alarm) = (0, NEVER);
            for (index, &at) in self.alarms.iter().enumerate() {
                if at < alarm {
                    (first, alarm) = (index, at);
                }
            }
            let until = alarm.min(end);
            if !self.advance(until) {
                continue;
            }
            if until == end {
                return;
            }
            self.alarms[first] = NEVER;
            let process = match self.threads.get(first) {
                Some(thread) => thread.process,
                None => first - self.threads.len(),
            };
            if self.processes[process].is_stopped {
                continue;
            }
            if first < self.threads.len() {
                self.alarms[first] = self.resume(first);
            } else if let Some(shim) = &mut self.processes[process].shim {
                let now = self.machine.now;
                shim.with(&self.tables, &mut self.machine, |it, shared, driver| {
                    it.review(shared, driver, now)
                });
            }
            self.set_alarms(process);
        }
    }

    /// Returns false if a thread was woken before `time`.
    fn advance(&mut self, time: Ns) -> bool {
        while self.machine.next_change <= time {
            self.machine.advance(self.machine.next_change);
            let (machine, alarms, count) = (&self.machine, &mut self.alarms, self.blocked.len());
            self.blocked.retain(|&(thread, place)| {
                let is_reached = machine.is_reached(place);
                if is_reached {
                    alarms[thread] = machine.now + 2 * MICROSECOND;
                }
                !is_reached
            });
            if self.blocked.len() < count {
                return false;
            }
        }
        self.machine.advance(time);
        true
    }

    fn set_alarms(&mut self, process: usize) {
        let Some(shim) = &self.processes[process].shim else { return };
        let review_at = if shim.waiting_threads == 0 { shim.review_at } else { NEVER };
        self.alarms[self.threads.len() + process] = review_at.max(self.machine.now);
        for slot in self.tables[shim.roster.gpu].woken.borrow_mut().drain(..) {
            for (thread, alarm) in self.threads.iter().zip(&mut self.alarms) {
                if thread.process == slot && matches!(thread.doing, Doing::Held(_)) {
                    *alarm = (self.machine.now + LATE_NS).min(*alarm);
                }
            }
        }
    }

    fn wait_for(&mut self, thread: usize, place: Place, since: Option<Ns>) -> Ns {
        self.threads[thread].doing = Doing::Waiting(place, since);
        self.blocked.push((thread, place));
        NEVER
    }

    /// Carries a thread on to its next pause, and returns when that ends.
    fn resume(&mut self, id: usize) -> Ns {
        let (now, thread) = (self.machine.now, &mut self.threads[id]);
        let process = &mut self.processes[thread.process];
        let mut held = None;
        match (std::mem::replace(&mut thread.doing, Doing::Nothing), &mut process.shim) {
            (Doing::Waiting(place, since), _) if !self.machine.is_reached(place) => {
                return self.wait_for(id, place, since);
            }
            (Doing::Waiting(_, Some(since)), Some(shim)) => {
                shim.with(&self.tables, &mut self.machine, |it, shared, driver| {
                    it.unblock(shared, driver, since, now)
                });
            }
            (Doing::Held(launch), Some(shim)) => {
                shim.waiting_threads -= 1;
                held = Some(launch);
            }
            (Doing::Launching(launch, submission), Some(shim)) => {
                shim.with(&self.tables, &mut self.machine, |it, _, _| {
                    it.submitted(&launch, submission)
                });
            }
            _ => {}
        }
        while thread.calls.is_empty() {
            process.job.program.step(
                thread.index,
                thread.steps,
                &mut thread.random,
                &mut thread.calls,
            );
            thread.steps += 1;
        }
        let call = thread.calls[0];
        if let Call::Launch { stream, .. }
        | Call::Collective { stream, .. }
        | Call::Copy { stream, .. }
        | Call::StreamWait { stream, .. } = call
        {
            let stream = process.streams[stream];
            let queue = &self.machine.streams[stream];
            if queue.depth() >= QUEUE_DEPTH && held.is_none() {
                return self.wait_for(id, (stream, queue.finished + 32), None);
            }
        }
        let until = self.call(id, call, held);
        let thread = &mut self.threads[id];
        if !matches!(thread.doing, Doing::Held(_)) {
            thread.calls.pop_front();
            thread.calls_made += 1;
            if let Some(times) = &mut thread.call_times {
                times.push(now);
            }
        }
        until
    }

    fn call(&mut self, id: usize, call: Call, held: Option<Launch>) -> Ns {
        let now = self.machine.now;
        let process = &mut self.processes[self.threads[id].process];
        match call {
            Call::Compute(ns) => {
                self.threads[id].doing = Doing::Computing { since: now };
                now + ns
            }
            Call::Launch { stream, function, blocks, ns } => {
                process.longest_kernel_ns = process.longest_kernel_ns.max(ns);
                self.launch(
                    id,
                    stream,
                    Kernel::new(64 * (function + 2), blocks),
                    Command::Kernel(ns),
                    held,
                )
            }
            Call::Collective { stream, step, ns } => {
                let command = Command::Collective { job: process.job.id, step, ns };
                self.launch(id, stream, Kernel::new(64, 1), command, held)
            }
            Call::Copy { stream, ns, predicted_ns } => {
                self.transfer(id, stream, predicted_ns, Command::Copy(ns)) + LAUNCH_CALL_NS
            }
            Call::Record { stream, event } => {
                let stream = process.streams[stream];
                process.events.resize(process.events.len().max(event + 1), None);
                process.events[event] = Some((stream, self.machine.streams[stream].end()));
                now
            }
            Call::StreamWait { stream, event } => match process.events.get(event) {
                Some(&Some(place)) => self.transfer(id, stream, 0, Command::Wait(place)),
                _ => now,
            },
            Call::Synchronise { event, is_hooked } => {
                let place = process.events.get(event).copied().flatten();
                let Some(place) = place.filter(|&it| !self.machine.is_reached(it)) else {
                    return now;
                };
                let shim =
                    process.shim.as_mut().filter(|it| is_hooked && it.scheduler.is_enforcing());
                let since = shim.map(|shim| shim.scheduler.block(now)).map(|()| now);
                self.wait_for(id, place, since)
            }
        }
    }

    fn transfer(&mut self, id: usize, stream: usize, ns: Ns, command: Command) -> Ns {
        let (process, mut at) = (&mut self.processes[self.threads[id].process], self.machine.now);
        let queue = process.streams[stream];
        if let Some(shim) = &mut process.shim {
            let (stream, now) = (shim.tallies[stream], at);
            if !stream.1.try_transfer(ns) {
                if shim.scheduler.wants_event_before(stream.0, ns, now) {
                    let event = shim.handles.record(&mut self.machine, queue, now);
                    shim.scheduler.recorded(stream.0, Some(event));
                    at = event.returned_at;
                }
                shim.with(&self.tables, &mut self.machine, |it, _, _| {
                    it.transfer(stream.0, ns, now)
                });
            }
        }
        at += RECORD_CALL_NS;
        self.machine.submit(queue, command, at);
        at
    }

    fn launch(
        &mut self,
        id: usize,
        stream: usize,
        kernel: Kernel,
        command: Command,
        held: Option<Launch>,
    ) -> Ns {
        let (thread, machine) = (&mut self.threads[id], &mut self.machine);
        let (process, now) = (&mut self.processes[thread.process], machine.now);
        let queue = process.streams[stream];
        let is_counted = |shim: &Shim| {
            held.is_none() && shim.tallies[stream].1.try_launch(&shim.estimate_cache, kernel)
        };
        let Some(shim) = process.shim.as_mut().filter(|shim| !is_counted(shim)) else {
            machine.submit(queue, command, now + LAUNCH_CALL_NS);
            return now + LAUNCH_CALL_NS;
        };
        let stream = shim.tallies[stream].0;
        let mut launch = held.unwrap_or(Launch::new(stream, kernel));
        let decision = shim.with(&self.tables, machine, |it, shared, driver| {
            it.admit(shared, driver, now, &mut launch)
        });
        let plan = match decision {
            Decision::Go(plan) => plan,
            Decision::Wait { until } => {
                shim.waiting_threads += 1;
                thread.doing = Doing::Held(launch);
                return until.max(now) + LATE_NS;
            }
        };
        // Asking takes a little time too.
        let at = now + RECORD_CALL_NS;
        let start = (plan == Plan::StartAndEnd).then(|| shim.handles.record(machine, queue, at));
        let called_at = start.map_or(at, |start| start.returned_at);
        let call = (called_at, called_at + LAUNCH_CALL_NS);
        machine.submit(queue, command, call.1);
        if plan == Plan::Untimed {
            return call.1;
        }
        let end = shim.handles.record(machine, queue, call.1);
        thread.doing = Doing::Launching(
            launch,
            Submission { plan, start, end: Some(end), call, is_accepted: true },
        );
        end.returned_at
    }
}
