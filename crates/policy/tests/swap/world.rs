//! One card on a virtual clock. Each program does what the shim would, by the real plan.

use gpufrac_policy::swap::*;
use gpufrac_policy::*;

pub const CARD: Bytes = Bytes::mib(24 << 10);
pub const STEP: Ms = 10;
pub const SECOND: Ms = 1000;

pub fn gib(gib: u64) -> Bytes {
    Bytes(gib << 30)
}

/// A program works, pauses, and works again. It takes its memory a GiB at a time as it first works.
#[derive(Clone, Debug)]
pub struct Program {
    pub size: Bytes,
    pub limits: Limits,
    pub starts_at: Ms,
    pub work: Ms,
    pub pause: Ms,
}

impl Program {
    pub fn swappable(size_gib: u64, percent: u64, work: Ms, pause: Ms) -> Self {
        let limits = Limits {
            compute: Some(Sourced::new(Compute::Share(Share::ratio(percent, 100)), Source::File)),
            swap: Some(Sourced::new(Swap::On, Source::File)),
            ..Limits::default()
        };
        Self { size: gib(size_gib), limits, starts_at: 0, work, pause }
    }

    pub fn busy(size_gib: u64, percent: u64) -> Self {
        Self::swappable(size_gib, percent, Ms::MAX, 0)
    }

    pub fn fixed(size_gib: u64, starts_at: Ms) -> Self {
        let memory_bytes = Some(Sourced::new(gib(size_gib), Source::File));
        let limits = Limits { memory_bytes, ..Limits::default() };
        Self { size: gib(size_gib), limits, starts_at, work: SECOND, pause: SECOND }
    }
}

#[derive(Clone, Debug)]
pub struct Running {
    pub program: Program,
    pub process: Process,
    activity: Activity,
    work_left: Ms,
    wakes_at: Ms,
    worked_at: Ms,
    move_began_at: Ms,
    is_first: bool,
    /// The GPU time that it has had, which the running programs divide by share.
    pub gpu_time: f64,
    pub swap_outs: u32,
    pub longest_wait: Ms,
    pub refusals: u32,
}

pub struct World {
    pub now: Ms,
    pub running: Vec<Running>,
    /// The time during which some swap was under way.
    pub swapping: Ms,
    roster: Roster,
}

fn move_time(residence: Residence, held: Bytes) -> Ms {
    if residence == Residence::SwappingOut {
        130 + held.0 / 3_000_000
    } else {
        150 + held.0 / 5_300_000
    }
}

impl World {
    pub fn new(programs: &[Program]) -> Self {
        let start = |(member, program): (usize, &Program)| Running {
            process: Process {
                member,
                tenant: member,
                held: Bytes(0),
                status: Status { obstacle: None, ..Status::default() },
                is_responsive: true,
            },
            activity: Activity::new(program.starts_at),
            work_left: program.work,
            wakes_at: program.starts_at,
            worked_at: 0,
            move_began_at: 0,
            is_first: false,
            gpu_time: 0.0,
            swap_outs: 0,
            longest_wait: 0,
            refusals: 0,
            program: program.clone(),
        };
        let running = programs.iter().enumerate().map(start).collect();
        Self { now: 0, running, swapping: 0, roster: Roster::default() }
    }

    /// A tenant's quota is set aside only once it has started.
    fn take_roster(&mut self) {
        let declare = |it: &Running| {
            let (key, name) = (TenantKey(it.process.member as u64), TenantName::lossy("a"));
            let limits = if it.program.starts_at <= self.now {
                it.program.limits
            } else {
                Limits::default()
            };
            Declaration { limits, ..Declaration::new(key, name, 0, 0) }
        };
        let declarations: Vec<_> = self.running.iter().map(declare).collect();
        self.roster = Roster::new(
            GpuUuid([0; 16]),
            CARD,
            &Grants::default(),
            declarations.iter().enumerate(),
        );
    }

    fn card(&self) -> Card<'_> {
        let processes = self.running.iter().map(|it| it.process).collect();
        Card { roster: &self.roster, processes, unmanaged: Bytes(0), speed: Speed::default() }
    }

    pub fn run_until(&mut self, end: Ms) -> &Self {
        while self.now < end {
            if self.now == 0 || self.running.iter().any(|it| it.program.starts_at == self.now) {
                self.take_roster();
            }
            self.step();
            self.now += STEP;
        }
        self
    }

    fn step(&mut self) {
        let plan = Plan::new(&self.card(), self.now);
        let is_contended = self.running.iter().any(|it| it.process.is_waiting());
        let mut working = Vec::new();
        for member in 0..self.running.len() {
            let has_room = |more| self.card().room_for(&self.roster.tenants[member]) >= Some(more);
            let it = &self.running[member];
            let may_grow = it.process.held < it.program.size && has_room(gib(1));
            if self.running[member].step(self.now, &plan, may_grow, is_contended) {
                working.push(member);
            }
        }
        let share = |member: usize| self.roster.tenants[member].entitled.as_f64();
        let shares: f64 = working.iter().map(|&member| share(member)).sum();
        for member in working {
            self.running[member].gpu_time += STEP as f64 * share(member) / shares;
        }

        let processes = || self.running.iter().map(|it| it.process);
        self.swapping += if processes().any(|it| it.is_moving()) { STEP } else { 0 };
        assert!(
            processes().map(|it| it.on_card()).sum::<Bytes>() <= CARD,
            "overfull at {}",
            self.now
        );
        assert!(processes().filter(|it| it.status.residence == Residence::SwappingIn).count() <= 1);
    }
}

impl Running {
    /// Returns whether it has worked.
    fn step(&mut self, now: Ms, plan: &Plan, may_grow: bool, is_contended: bool) -> bool {
        let Process { member, held, status, .. } = &mut self.process;
        let (verdict, wants_to_work) = (plan.verdicts.get(member), now >= self.wakes_at);
        let has_moved = now >= self.move_began_at + move_time(status.residence, *held);
        let waited = status.wait.map_or(0, |wait| now - wait.since);
        self.longest_wait = self.longest_wait.max(waited);
        let mut has_worked = false;
        match (status.residence, verdict) {
            (Residence::Resident, _) if plan.out.contains(member) => {
                (status.residence, self.move_began_at) = (Residence::SwappingOut, now);
                self.swap_outs += 1;
            }
            (Residence::SwappingOut, _) if has_moved => {
                status.residence = Residence::SwappedOut;
                self.activity.swapped_out(self.move_began_at, now);
            }
            (Residence::SwappedOut, Some(&Verdict::Go { is_first })) => {
                (status.residence, self.move_began_at, self.is_first) =
                    (Residence::SwappingIn, now, is_first);
            }
            (Residence::SwappedOut, None) if wants_to_work => {
                self.activity.recalled(self.wakes_at.max(self.move_began_at));
                status.wait = Some(Wait { goal: *held, since: now });
            }
            (Residence::SwappingIn, _) if has_moved => {
                status.residence = Residence::Resident;
                status.wait.take_if(|wait| wait.goal <= *held);
                self.activity.admitted(now, self.is_first);
            }
            (Residence::Resident, Some(&Verdict::Go { is_first })) => {
                self.activity.admitted(now, is_first);
                held.0 += if may_grow { gib(1).0 } else { 0 };
                status.wait.take_if(|_| may_grow);
            }
            (Residence::Resident, Some(Verdict::Hopeless)) => {
                (self.refusals, status.wait) = (self.refusals + 1, None);
                self.program.size = *held;
            }
            (Residence::Resident, None) if wants_to_work => {
                self.worked_at = now;
                if may_grow {
                    held.0 += gib(1).0;
                } else if *held < self.program.size {
                    status.wait = Some(Wait { goal: held.saturating_add(gib(1)), since: now });
                } else {
                    has_worked = true;
                    self.work_left = self.work_left.saturating_sub(STEP);
                    if self.work_left == 0 {
                        (self.work_left, self.wakes_at) =
                            (self.program.work, now + self.program.pause);
                    }
                }
            }
            _ => {}
        }
        if status.residence == Residence::Resident {
            self.activity.observe(self.worked_at, is_contended);
        }
        (status.idle_at, status.turn_began_at) =
            (self.activity.idle_at(), self.activity.turn_began_at());
        has_worked
    }
}
