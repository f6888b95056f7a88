//! The swapper: the thread that watches the plan, and moves this process out and in.

use super::moves::{self, Services, Stayed};
use super::neighbours::MOVE_TIMEOUT;
use super::readiness::Readiness;
use super::shortfall::{LONG_WAIT, MEASURE_PERIOD};
use super::{measure, report};
use crate::gpu::Gpu;
use crate::{companion, gate, threads};
use gpufrac_driver::cuda::CUDA_ERROR_OPERATING_SYSTEM;
use gpufrac_policy::swap::{Ms, Obstacle, Plan, Residence, Verdict, Wait};
use gpufrac_table::{SwapRequest, now_ms};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// How long it sleeps when nobody waits for room, when somebody does, and at the least.
const QUIET_PERIOD: Ms = 1000;
const CONTENDED_PERIOD: Ms = 50;
const MIN_PERIOD: Ms = 1;
/// How long calls and work are first given to finish. It doubles each time that they don't.
const FIRST_LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LOCK_TIMEOUT: Duration = Duration::from_secs(640);
/// How long an obstacle that may pass is believed.
const OBSTACLE_TIMEOUT: Ms = 10_000;
/// A light call that has been in the driver this long is blocked there.
const LIGHT_CALL_TIMEOUT: Ms = 250;
/// An exit that takes this long may be blocked in the driver's own shutdown.
const EXIT_TIMEOUT: Ms = 2000;
/// A wait that no swap can end gets a line after this long.
const HOPELESS_WAIT: Ms = 2000;
const MAX_RESTORE_ATTEMPTS: u32 = 5;

struct Swapper {
    gpu: &'static Gpu,
    services: Services,
    readiness: Readiness,
    is_ready: bool,
    /// What keeps it resident, and until when.
    obstacle: Option<(Obstacle, Ms)>,
    lock_timeout: Duration,
    /// The rest is about its time swapped out.
    away: Away,
}

#[derive(Default)]
struct Away {
    measured_at: Ms,
    has_reported_wait: bool,
    failed_restores: u32,
    /// The start of the light call that was in the driver at the last look.
    suspect_call: Option<Ms>,
    is_call_blocked: bool,
    exiting_since: Option<Ms>,
}

/// Returns once the process is ready to be swapped, or is known not to be. A trial needs room, and
/// there is most before the process has taken any.
pub(super) fn start(gpu: &'static Gpu, services: Services) {
    gpu.member.update_swap_status(|status| status.obstacle = Some(Obstacle::Untried));
    let (is_prepared, prepared) = mpsc::channel::<()>();
    let run = move || {
        let (readiness, is_ready, obstacle, away) = Default::default();
        let lock_timeout = FIRST_LOCK_TIMEOUT;
        let mut swapper =
            Swapper { gpu, services, readiness, is_ready, obstacle, lock_timeout, away };
        swapper.publish(now_ms());
        drop(is_prepared);
        swapper.run();
    };
    match threads::spawn("gpufrac-swap", Box::new(run)) {
        Ok(_) => _ = prepared.recv(),
        Err(error) => log!(Warn, "cannot start a thread, so this process stays resident: {error}"),
    }
}

/// The driver mustn't shut down in the middle of a swap.
pub fn before_exit(gpu: &Gpu) {
    if gate::is_absent() {
        return;
    }
    gate::begin_exit();
    gate::wake_swapper();
    let since = Instant::now();
    while gpu.member.swap_status().residence.is_moving() && since.elapsed() < MOVE_TIMEOUT {
        thread::sleep(Duration::from_millis(1));
    }
}

impl Swapper {
    fn run(&mut self) {
        while self.obstacle.is_none_or(|(obstacle, _)| obstacle != Obstacle::Lost) {
            let futex = self.gpu.member.swap_futex();
            let pause = match self.gpu.member.swap_status().residence {
                Residence::SwappedOut => self.look_while_away(now_ms()),
                _ => self.look_while_resident(now_ms()),
            };
            futex.wait(Duration::from_millis(pause));
        }
        self.gpu.update_swap(|own| own.recall = None);
        self.gpu.member.update_swap_status(|status| status.obstacle = Some(Obstacle::Lost));
    }

    fn is_swappable(&self) -> bool {
        self.gpu.member.roster_snapshot().tenant().limits.is_swappable()
    }

    /// Says what keeps the process resident, if anything does, having prepared it if need be.
    fn publish(&mut self, now: Ms) -> Option<Obstacle> {
        self.obstacle.take_if(|&mut (_, until)| now >= until);
        let lasting = gate::pinned().or(gate::is_exiting().then_some(Obstacle::Exiting));
        if !self.is_ready && self.obstacle.is_none() && lasting.is_none() && self.is_swappable() {
            let prepared = self.readiness.prepare(self.gpu);
            let until = |it| match it {
                Obstacle::Untried => now_ms() + QUIET_PERIOD,
                Obstacle::NoCompanion => now_ms() + OBSTACLE_TIMEOUT,
                _ => Ms::MAX,
            };
            (self.is_ready, self.obstacle) =
                (prepared.is_ok(), prepared.err().map(|it| (it, until(it))));
        }
        self.readiness.upkeep(self.gpu);
        let untried = (!self.is_ready).then_some(Obstacle::Untried);
        let obstacle = lasting.or(self.obstacle.map(|(obstacle, _)| obstacle)).or(untried);
        self.gpu.member.update_swap_status(|status| status.obstacle = obstacle);
        obstacle
    }

    /// Returns how long to sleep.
    fn look_while_resident(&mut self, now: Ms) -> Ms {
        let gpu = self.gpu;
        let request = gpu.member.swap_request();
        match request {
            Some(SwapRequest::Out) => _ = self.obstacle.take_if(|&mut (_, until)| until < Ms::MAX),
            Some(SwapRequest::In) => gpu.member.finish_swap_request(SwapRequest::In),
            None => {}
        }
        let obstacle = self.publish(now);
        let is_contended =
            gpu.member.with_card(|card, _| card.processes.iter().any(|it| it.is_waiting()));
        let mut active_at = gate::recalled_at().map_or_else(|| gate::last_active_at(now), |_| now);
        let mut idle_at = gpu.update_swap(|own| own.activity.idle_at_after(active_at));
        // Work that is still running keeps it busy. Asking takes calls, so it is the last resort.
        let has_work = || (self.services.is_capturing)() || (self.services.has_work)();
        if idle_at <= now && !gate::is_exiting() && has_work() {
            active_at = now;
        }
        gpu.update_swap(|own| {
            own.activity.observe(active_at, is_contended);
            idle_at = own.activity.idle_at();
        });

        let is_chosen =
            || gpu.member.with_card(|card, own| Plan::new(card, now).out.contains(&own));
        let is_asked = request == Some(SwapRequest::Out) && self.is_swappable();
        let mut pause = match is_contended {
            true if idle_at > now && obstacle.is_none() => {
                ((idle_at - now) / 2).clamp(MIN_PERIOD, CONTENDED_PERIOD)
            }
            true => CONTENDED_PERIOD,
            false => QUIET_PERIOD,
        };
        if obstacle.is_none() && gpu.member.held().0 > 0 && (is_asked || is_chosen()) {
            match moves::swap_out(
                gpu,
                &self.services,
                self.lock_timeout,
                !is_asked && idle_at <= now,
            ) {
                Ok(()) => {
                    if !is_asked {
                        gpu.update_swap(|own| own.activity.swapped_out(now, now_ms()));
                    }
                    (self.lock_timeout, self.away, pause) =
                        (FIRST_LOCK_TIMEOUT, Away::default(), 0);
                }
                // Two that stood in each other's way don't try again together.
                Err(Stayed::ForNow) => {
                    thread::sleep(Duration::from_millis(
                        gpu.member.with_card(|_, own| 1 + own as Ms % 16),
                    ));
                    return 0;
                }
                Err(Stayed::Because(obstacle)) => self.stay(obstacle),
            }
        }
        if request == Some(SwapRequest::Out) {
            gpu.member.finish_swap_request(SwapRequest::Out);
        }
        pause
    }

    fn stay(&mut self, obstacle: Obstacle) {
        let mut lasts = if obstacle == Obstacle::Lost { Ms::MAX } else { OBSTACLE_TIMEOUT };
        if obstacle == Obstacle::UnfinishedWork {
            // Its calls have stood still for that long, so it is left alone for longer.
            lasts = 2000 * self.lock_timeout.as_secs();
            self.lock_timeout = (self.lock_timeout * 2).min(MAX_LOCK_TIMEOUT);
        }
        self.obstacle = Some((obstacle, now_ms().saturating_add(lasts)));
        self.gpu.member.update_swap_status(|status| status.obstacle = Some(obstacle));
    }

    /// Since when something has needed the driver, though no call may be waiting at the gate.
    fn wanted_since(&mut self, now: Ms) -> Option<Ms> {
        let away = &mut self.away;
        let suspect = gate::oldest_light_call().filter(|&at| now > at + LIGHT_CALL_TIMEOUT / 2);
        // Seen twice, since the first look may have come just after the process was stopped.
        if std::mem::replace(&mut away.suspect_call, suspect) == suspect && suspect.is_some() {
            gate::recall_for_light_calls();
            away.is_call_blocked = true;
        }
        away.exiting_since = away.exiting_since.or(gate::is_exiting().then_some(now));
        let is_exit_blocked = away.exiting_since.is_some_and(|since| now > since + EXIT_TIMEOUT);
        let is_asked = self.gpu.member.swap_request() == Some(SwapRequest::In);
        // A tenant that is no longer swappable has its room set aside.
        let is_wanted = away.is_call_blocked || is_exit_blocked || is_asked || !self.is_swappable();
        gate::recalled_at().or(is_wanted.then_some(now))
    }

    fn look_while_away(&mut self, now: Ms) -> Ms {
        let gpu = self.gpu;
        gpu.member.finish_swap_request(SwapRequest::Out);
        self.readiness.upkeep(gpu);
        let (wanted_since, goal) = (self.wanted_since(now), gpu.member.held());
        let is_waiting = wanted_since.is_some() || gpu.member.swap_status().wait.is_some();
        // Before anyone acts on the last figure, which may be hours old.
        let mut is_measured = true;
        if is_waiting && now >= self.away.measured_at + MEASURE_PERIOD {
            gpu.member.reclaim_dead();
            is_measured = companion::ask(|| measure::unmanaged(gpu, gpu.nvml()?)).is_some();
            self.away.measured_at = now;
        }
        gpu.update_swap(|own| {
            if let Some(called_at) = gate::recalled_at() {
                own.activity.recalled(called_at);
            }
            // It joins the queue now: a call that came during its swap-out mustn't put it ahead of
            // the process that it made way for.
            own.recall = wanted_since.and(own.recall.or(Some(Wait { goal, since: now })));
        });
        let Some(Wait { goal, since }) = gpu.member.swap_status().wait else {
            self.away.has_reported_wait = false;
            let is_watching = self.away.suspect_call.is_some() || gate::is_exiting();
            return if is_watching { LIGHT_CALL_TIMEOUT / 2 } else { QUIET_PERIOD };
        };
        let waited = now.saturating_sub(since);
        match gpu.member.with_card(|card, own| Plan::new(card, now).verdicts.remove(&own)) {
            _ if !is_measured => {
                log_once!(
                    Warn,
                    "this process stays swapped out until NVML can say how much of {} is free",
                    gpu.id
                );
            }
            Some(Verdict::Go { is_first }) => return self.come_in(is_first),
            Some(Verdict::Wait(awaited)) if waited > LONG_WAIT => {
                log_once!(Warn, "{}", report::waiting(gpu, goal, waited, Some(&awaited)));
            }
            Some(Verdict::Hopeless) if waited > HOPELESS_WAIT && !self.away.has_reported_wait => {
                self.away.has_reported_wait = true;
                log!(Warn, "{}", report::waiting(gpu, goal, waited, None));
            }
            _ => {}
        }
        if waited > LONG_WAIT { MEASURE_PERIOD } else { CONTENDED_PERIOD }
    }

    fn come_in(&mut self, is_first: bool) -> Ms {
        let gpu = self.gpu;
        match moves::swap_in(gpu) {
            Ok(()) => {
                gpu.update_swap(|own| {
                    own.activity.admitted(now_ms(), is_first);
                    own.recall = None;
                });
                gpu.member.update_swap_status(|status| status.residence = Residence::Resident);
                gate::open();
                gpu.wake_helper();
                gpu.member.finish_swap_request(SwapRequest::In);
            }
            // Its own announcements have woken the futex.
            Err(Stayed::ForNow) => thread::sleep(Duration::from_millis(CONTENDED_PERIOD / 5)),
            Err(Stayed::Because(Obstacle::Lost)) => self.stay(Obstacle::Lost),
            Err(Stayed::Because(_)) if self.away.failed_restores < MAX_RESTORE_ATTEMPTS => {
                thread::sleep(Duration::from_millis(100 << self.away.failed_restores));
                self.away.failed_restores += 1;
            }
            Err(Stayed::Because(_)) => {
                moves::lose(gpu, "restore", CUDA_ERROR_OPERATING_SYSTEM);
                self.stay(Obstacle::Lost);
            }
        }
        0
    }
}
