//! Runs a mix with the scheduler, without it, and each tenant alone, and compares them.

use crate::driver::Hardware;
use crate::world::{Job, START, World};
use crate::{ratio, scale};
use gpufrac_scheduler::*;

/// How often a run is looked at.
const TICK_NS: Ns = MILLISECOND;
const NEWCOMER_NS: Ns = 250 * MILLISECOND;

#[derive(Clone, Debug)]
pub struct Mix {
    pub hardware: Hardware,
    /// Tenants are numbered from 0.
    pub jobs: Vec<Job>,
    /// One of them is killed that long after the start, before anything is measured.
    pub exit: Option<(usize, Ns)>,
    pub window_ns: Ns,
}

/// How far one tenant has got.
#[derive(Clone, Copy, Default)]
struct Reading {
    /// On the first GPU.
    busy_ns: Ns,
    work_ns: Ns,
    calls: usize,
    computing_ns: Ns,
}

fn read(world: &World, tenant: usize) -> Reading {
    let mut processes =
        (0..world.processes.len()).filter(|&it| world.processes[it].job.tenant == tenant);
    let first = processes.next().unwrap();
    let thread = world.first_thread(first);
    let (calls, computing_ns) = (world.threads[thread].calls_made, world.computing_ns(thread));
    let mut reading = Reading { calls, computing_ns, ..Reading::default() };
    for context in processes.chain([first]).map(|it| world.machine.contexts[it]) {
        reading.busy_ns += if context.gpu == 0 { context.busy_ns } else { 0 };
        reading.work_ns += context.work_ns;
    }
    reading
}

/// What one tenant got in one run.
#[derive(Clone, Copy, Default)]
struct Record {
    start: Reading,
    /// A second into the measurement, and at its end.
    early: Reading,
    end: Reading,
    /// The most by which any stretch of the run passed the limit.
    excess_ns: Ns,
    longest_kernel_ns: Ns,
}

/// What one tenant got, over the measurement.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub entitlement: Option<Entitlement>,
    pub has_left: bool,
    /// Its speed against running alone, with the scheduler and with no shim.
    pub speed: f64,
    pub bare_speed: f64,
    /// The part of the time that it used: with the scheduler, with no shim, alone, and with the
    /// scheduler in the first second.
    pub busy: f64,
    pub bare_busy: f64,
    pub alone_busy: f64,
    pub early_busy: f64,
    pub excess_ns: Ns,
    pub longest_kernel_ns: Ns,
}

impl Mix {
    pub fn tenants(&self) -> usize {
        self.jobs.iter().map(|job| job.tenant + 1).max().unwrap()
    }

    pub fn job_of(&self, tenant: usize) -> &Job {
        self.jobs.iter().find(|job| job.tenant == tenant).unwrap()
    }

    /// The measurement begins when the last to arrive is due its share, or at `begins_ns`.
    fn run(&self, jobs: &[Job], begins_ns: Option<Ns>) -> (Vec<Record>, Ns) {
        let mut world = World::new(self.hardware, jobs);
        let mut records = vec![Record::default(); self.tenants()];
        let limit = |tenant| {
            Some((tenant, jobs.iter().find(|it| it.tenant == tenant)?.entitlement?.limit?.as_f64()))
        };
        let mut limits: Vec<_> = (0..self.tenants())
            .filter_map(limit)
            .map(|(tenant, limit)| (tenant, limit, 0, 0))
            .collect();
        let mut run_until = |world: &mut World, records: &mut [Record], ns: Ns| {
            while world.machine.now < START + ns {
                let step_ns = if limits.is_empty() { Ns::MAX } else { TICK_NS };
                let step_ns = step_ns.min(START + ns - world.machine.now);
                world.run_for(step_ns);
                for (tenant, limit, last_ns, excess_ns) in &mut limits {
                    let busy_ns = read(world, *tenant).busy_ns;
                    let used_ns = busy_ns - std::mem::replace(last_ns, busy_ns);
                    *excess_ns = (*excess_ns + used_ns - scale(step_ns, *limit)).max(0);
                    records[*tenant].excess_ns = records[*tenant].excess_ns.max(*excess_ns);
                }
            }
        };
        if let Some((tenant, ns)) = self.exit {
            run_until(&mut world, &mut records, ns);
            (0..jobs.len()).filter(|&it| jobs[it].tenant == tenant).for_each(|it| world.kill(it));
        }
        let due_ns = jobs.iter().map(|job| job.arrives_ns).max().unwrap() + NEWCOMER_NS;
        run_until(&mut world, &mut records, due_ns);
        let longest_ns = world
            .processes
            .iter()
            .map(|it| it.longest_kernel_ns)
            .filter(|&ns| ns < 100 * SECOND)
            .max();
        let begins_ns =
            begins_ns.unwrap_or((world.machine.now - START).max(due_ns + longest_ns.unwrap_or(0)));
        type Place = fn(&mut Record) -> &mut Reading;
        let stops: [(Ns, Place); 3] = [
            (0, |it| &mut it.start),
            (SECOND, |it| &mut it.early),
            (self.window_ns, |it| &mut it.end),
        ];
        for (ns, place) in stops {
            run_until(&mut world, &mut records, begins_ns + ns);
            records
                .iter_mut()
                .enumerate()
                .for_each(|(tenant, it)| *place(it) = read(&world, tenant));
        }
        for process in &world.processes {
            let longest_ns = &mut records[process.job.tenant].longest_kernel_ns;
            *longest_ns = process.longest_kernel_ns.max(*longest_ns);
        }
        (records, begins_ns)
    }

    /// When a tenant that ran alone would have got as far as each of `readings`, and how busy it
    /// would have kept the GPU.
    fn alone(&self, bare: &[Job], tenant: usize, readings: [Reading; 4]) -> ([Ns; 4], f64) {
        let own = bare.iter().filter(|job| job.tenant == tenant);
        let jobs: Vec<_> = own.map(|job| Job { arrives_ns: 0, ..job.clone() }).collect();
        let mut world = World::new(self.hardware, &jobs);
        world.threads[0].call_times = Some(Vec::new());
        let work_ns = readings.iter().map(|it| it.work_ns).max().unwrap();
        let mut curve = vec![0];
        while curve[curve.len() - 1] <= work_ns
            && curve.len() < usize::try_from(4 * self.window_ns / TICK_NS).unwrap()
        {
            world.run_for(TICK_NS);
            curve.push(read(&world, tenant).work_ns);
        }
        let times = world.threads[0].call_times.as_ref().unwrap();
        let at = |reading: Reading| {
            // The work says when, to a tick, unless the GPU was idle then. The host then says.
            let tick = |index: usize| TICK_NS * Ns::try_from(index).unwrap();
            let first = tick(curve.partition_point(|&ns| ns < reading.work_ns)) - TICK_NS;
            let last = tick(curve.partition_point(|&ns| ns <= reading.work_ns));
            let called_at =
                times.get(reading.calls.saturating_sub(1)).map_or(last, |at| at - START);
            (called_at + reading.computing_ns).clamp(first, last)
        };
        (readings.map(at), ratio(read(&world, tenant).busy_ns, world.machine.now - START))
    }

    pub fn judge(&self) -> Vec<Outcome> {
        let bare_jobs: Vec<_> =
            self.jobs.iter().map(|job| Job { entitlement: None, ..job.clone() }).collect();
        let (ours, begins_ns) = self.run(&self.jobs, None);
        let (bare, _) = self.run(&bare_jobs, Some(begins_ns));
        let outcome = |tenant: usize| {
            let (ours, bare) = (ours[tenant], bare[tenant]);
            let (at, alone_busy) =
                self.alone(&bare_jobs, tenant, [ours.start, ours.end, bare.start, bare.end]);
            Outcome {
                entitlement: self.job_of(tenant).entitlement,
                has_left: self.exit.is_some_and(|(left, _)| left == tenant),
                speed: ratio(at[1] - at[0], self.window_ns),
                bare_speed: ratio(at[3] - at[2], self.window_ns),
                busy: ratio(ours.end.busy_ns - ours.start.busy_ns, self.window_ns),
                bare_busy: ratio(bare.end.busy_ns - bare.start.busy_ns, self.window_ns),
                alone_busy,
                early_busy: ratio(ours.early.busy_ns - ours.start.busy_ns, SECOND),
                excess_ns: ours.excess_ns,
                longest_kernel_ns: ours.longest_kernel_ns,
            }
        };
        (0..self.tenants()).map(outcome).collect()
    }
}
