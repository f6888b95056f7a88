//! What happens in the demo, and what is measured.

use super::models;
use super::screen::{ModelView, Scene, Screen, StepView, TenantView};
use super::stage::{ROLES, Stage};
use crate::text::percent;
use crate::{interrupt, swap};
use anyhow::{Result, ensure};
use gpufrac_bench::load::Load;
use gpufrac_host::Signals;
use gpufrac_policy::Bytes;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

const TITLE: &str = "gpufrac demo: three unmodified CUDA programs share one";
const FRAME: Duration = Duration::from_millis(100);
/// The bars show the share received over this long.
const WINDOW: Duration = Duration::from_secs(1);
/// Left out of a step's result: work queued in the step before is still running.
const SETTLING: Duration = Duration::from_millis(500);

/// Indices into [`ROLES`].
const GREEDY: usize = 0;
const IDLER: usize = 1;
/// The greedy tenant takes this part of its quota in each frame, so that the bar is seen to fill.
const BLOCKS_IN_QUOTA: usize = 16;
const MIN_BLOCK_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Start,
    Fill,
    Idle,
    Resume,
}

const STEPS: [(Action, &str, Duration); 4] = [
    (Action::Start, "All three want the whole GPU.", Duration::from_secs(4)),
    (
        Action::Fill,
        "notebook allocates until it is refused. The others carry on.",
        Duration::from_secs(4),
    ),
    (Action::Idle, "training goes idle, and the others borrow its time.", Duration::from_secs(4)),
    (Action::Resume, "training returns, and has its share back.", Duration::from_secs(3)),
];

#[derive(Clone)]
struct Sample {
    at: Instant,
    gpu_time_ns: Vec<u64>,
}

impl Sample {
    fn take(stage: &mut Stage) -> Result<Self> {
        Ok(Self { gpu_time_ns: stage.gpu_time_ns()?, at: Instant::now() })
    }

    fn shares_since(&self, earlier: &Self) -> impl Iterator<Item = f64> {
        let span_ns = (self.at - earlier.at).as_nanos().max(1) as f64;
        let pairs = self.gpu_time_ns.iter().zip(&earlier.gpu_time_ns);
        pairs.map(move |(now, then)| now.saturating_sub(*then) as f64 / span_ns)
    }
}

pub fn play(stage: &mut Stage, signals: &Signals) -> Result<()> {
    let scene = opening_scene(stage)?;
    let (screen, window) = (Screen::open(&scene)?, VecDeque::from([Sample::take(stage)?]));
    let mut play = Play { stage, signals, scene, screen, window };
    for (action, title, length) in STEPS {
        play.announce(title);
        begin(action, play.stage, &mut play.scene)?;
        let shares = play.frames(|stage, scene, elapsed| {
            if action == Action::Fill && !scene.tenants[GREEDY].is_refused {
                allocate(stage, &mut scene.tenants[GREEDY])?;
            }
            Ok(elapsed < length)
        })?;
        let refusal = (action == Action::Fill).then(|| refusal(&play.scene.tenants[GREEDY]));
        play.conclude(refusal.transpose()?, &shares)?;
    }
    play.swap()
}

struct Play<'a> {
    stage: &'a mut Stage,
    signals: &'a Signals,
    scene: Scene,
    screen: Screen,
    /// The samples of the last [`WINDOW`].
    window: VecDeque<Sample>,
}

impl Play<'_> {
    fn announce(&mut self, title: &str) {
        let title = format!("{}. {title}", self.scene.steps.len() + 1);
        self.scene.steps.push(StepView { title, results: Vec::new() });
    }

    /// Draws a frame after each call of `act`, until that returns false. Returns the shares received.
    fn frames(
        &mut self,
        mut act: impl FnMut(&mut Stage, &mut Scene, Duration) -> Result<bool>,
    ) -> Result<Vec<f64>> {
        let Self { stage, signals, scene, screen, window } = self;
        let began = Sample::take(stage)?;
        let mut settled = began.clone();
        loop {
            interrupt::sleep(signals, FRAME)?;
            let goes_on = act(stage, scene, began.at.elapsed())?;
            let latest = Sample::take(stage)?;
            while window.get(1).is_some_and(|next| latest.at - next.at >= WINDOW) {
                window.pop_front();
            }
            show_readings(stage, scene, latest.shares_since(&window[0]))?;
            window.push_back(latest.clone());
            screen.show(scene)?;
            if !goes_on {
                return Ok(latest.shares_since(&settled).collect());
            }
            if latest.at - began.at <= SETTLING {
                settled = latest;
            }
        }
    }

    fn conclude(&mut self, result: Option<String>, shares: &[f64]) -> Result<()> {
        let shares = self.scene.tenants.iter().zip(shares);
        let shares: Vec<_> =
            shares.map(|(t, share)| format!("{} {}", t.name, percent(*share))).collect();
        let received = (!shares.is_empty()).then(|| format!("received: {}", shares.join(", ")));
        let step = self.scene.steps.last_mut().expect("a step has begun");
        step.results = result.into_iter().chain(received).collect();
        Ok(self.screen.show(&self.scene)?)
    }

    /// The last step. A real GPU may be too small for it, or unable to swap.
    fn swap(&mut self) -> Result<()> {
        let (lender, room, quota) = (ROLES[IDLER].name, models::ROOM, models::QUOTA);
        self.announce(&format!(
            "{lender} gives up {room}, in which two swappable {quota} models take turns."
        ));
        self.screen.show(&self.scene)?;
        let TenantView { quota_bytes, used_bytes, .. } = self.scene.tenants[IDLER];
        let kept = Bytes(quota_bytes as u64).saturating_sub(room);
        if kept <= Bytes(used_bytes as u64) {
            return self.conclude(Some("left out: this GPU is too small".into()), &[]);
        }
        self.stage.set_memory(lender, kept)?;
        let mut loads = self.stage.start_models()?;
        let (pids, is_cancelled): (Vec<_>, _) =
            (loads.iter().map(Load::pid).collect(), AtomicBool::new(false));
        let (shares, answers) = thread::scope(|scope| {
            let conversation = scope.spawn(|| models::converse(&mut loads, &is_cancelled));
            let shares = self.frames(|stage, scene, _| {
                let goes_on = !conversation.is_finished();
                let view = |(name, pid): (_, &u32)| {
                    let found = swap::find_process(&stage.host.folder, *pid);
                    let (held, status) =
                        found.map(|(.., it)| (it.held, it.swap)).unwrap_or_default();
                    ModelView { name, held, residence: status.residence }
                };
                scene.models = models::NAMES.into_iter().zip(&pids).map(view).collect();
                Ok(goes_on)
            });
            is_cancelled.store(true, Relaxed);
            (shares, conversation.join().expect("it doesn't panic"))
        });
        let shares = shares?;
        // The first model is the first that has to make way.
        let first = swap::find_process(&self.stage.host.folder, pids[0]);
        let obstacle = first.and_then(|(.., it)| it.swap.obstacle);
        let result = match (answers, obstacle) {
            (Err(_), Some(obstacle)) => format!("no swap: {obstacle}"),
            (answers, _) => answers?,
        };
        self.conclude(Some(result), &shares)?;
        loads.into_iter().for_each(Load::finish);
        Ok(())
    }
}

fn opening_scene(stage: &mut Stage) -> Result<Scene> {
    let name = &stage.loads[0].ready()?.gpu_name;
    let heading = match stage.simulated_because {
        Some(reason) => [
            format!("{TITLE} SIMULATED GPU"),
            format!("{reason} Times come from the simulator's own record."),
        ],
        None => [format!("{TITLE} GPU"), format!("{name}. Times come from completed work.")],
    };
    let tenants = ROLES.iter().map(|role| TenantView {
        name: role.name,
        kernels: role.kernels,
        promised: role.fraction,
        ..TenantView::default()
    });
    let mut scene =
        Scene { heading, tenants: tenants.collect(), models: Vec::new(), steps: Vec::new() };
    show_readings(stage, &mut scene, std::iter::repeat(0.0))?;
    // Without quotas, the second step would fill a whole card that others may be using.
    let card_bytes: f64 = scene.tenants.iter().map(|tenant| tenant.quota_bytes as f64).sum();
    let error = |tenant: &TenantView| tenant.quota_bytes as f64 / card_bytes - tenant.promised;
    ensure!(
        scene.tenants.iter().all(|tenant| error(tenant).abs() < 0.01),
        "the tenants don't see their quotas, so the shim is not working with this driver"
    );
    Ok(scene)
}

fn begin(action: Action, stage: &mut Stage, scene: &mut Scene) -> Result<()> {
    scene.tenants[IDLER].is_idle = action == Action::Idle;
    match action {
        Action::Start => stage.loads.iter_mut().try_for_each(|load| load.go()),
        Action::Fill => Ok(()),
        Action::Idle => stage.loads[IDLER].pause(),
        Action::Resume => stage.loads[IDLER].go(),
    }
}

/// One more block, or else ever smaller ones, up to the very edge of the quota.
fn allocate(stage: &mut Stage, tenant: &mut TenantView) -> Result<()> {
    let load = &mut stage.loads[GREEDY];
    let mut block_bytes = (tenant.quota_bytes / BLOCKS_IN_QUOTA).next_multiple_of(MIN_BLOCK_BYTES);
    let filled = load.fill(block_bytes, 1)?;
    ensure!(filled.held_bytes <= tenant.quota_bytes, "{} got past its quota", tenant.name);
    tenant.is_refused = filled.refused;
    while filled.refused && block_bytes > MIN_BLOCK_BYTES {
        block_bytes = (block_bytes / 2).next_multiple_of(MIN_BLOCK_BYTES);
        load.fill(block_bytes, 1)?;
    }
    Ok(())
}

fn show_readings(
    stage: &mut Stage,
    scene: &mut Scene,
    shares: impl Iterator<Item = f64>,
) -> Result<()> {
    for ((tenant, load), share) in scene.tenants.iter_mut().zip(&mut stage.loads).zip(shares) {
        let memory = load.memory()?;
        tenant.received = share;
        tenant.quota_bytes = memory.total_bytes;
        tenant.used_bytes = memory.total_bytes.saturating_sub(memory.free_bytes);
    }
    Ok(())
}

fn refusal(greedy: &TenantView) -> Result<String> {
    ensure!(greedy.is_refused, "{} was never refused memory", greedy.name);
    let [used, quota] = [greedy.used_bytes, greedy.quota_bytes].map(|n| Bytes(n as u64));
    Ok(format!("CUDA_ERROR_OUT_OF_MEMORY at {used} of a {quota} quota"))
}
