//! What happens in the demo, and what is measured.

use super::screen::{Scene, Screen, StepView, TenantView};
use super::stage::{ROLES, Stage};
use crate::interrupt;
use crate::text::percent;
use anyhow::{Result, ensure};
use gpufrac_host::Signals;
use gpufrac_policy::Bytes;
use std::collections::VecDeque;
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
    let mut scene = opening_scene(stage)?;
    let mut screen = Screen::open(&scene)?;
    let mut window = VecDeque::from([Sample::take(stage)?]);
    for (index, (action, title, length)) in STEPS.into_iter().enumerate() {
        scene.steps.push(StepView { title: format!("{}. {title}", index + 1), results: vec![] });
        begin(action, stage, &mut scene)?;
        let began = Sample::take(stage)?;
        let (mut settled, mut latest) = (began.clone(), began.clone());
        while latest.at - began.at < length {
            interrupt::sleep(signals, FRAME)?;
            if action == Action::Fill && !scene.tenants[GREEDY].is_refused {
                allocate(stage, &mut scene.tenants[GREEDY])?;
            }
            latest = Sample::take(stage)?;
            if latest.at - began.at <= SETTLING {
                settled = latest.clone();
            }
            while window.get(1).is_some_and(|next| latest.at - next.at >= WINDOW) {
                window.pop_front();
            }
            show_readings(stage, &mut scene, latest.shares_since(&window[0]))?;
            window.push_back(latest.clone());
            screen.show(&scene)?;
        }
        scene.steps[index].results = results(action, &scene, latest.shares_since(&settled));
        screen.show(&scene)?;
    }
    ensure!(scene.tenants[GREEDY].is_refused, "{} was never refused memory", ROLES[GREEDY].name);
    Ok(())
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
    let mut scene = Scene { heading, tenants: tenants.collect(), steps: Vec::new() };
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

fn results(action: Action, scene: &Scene, shares: impl Iterator<Item = f64>) -> Vec<String> {
    let shares = scene.tenants.iter().zip(shares);
    let shares: Vec<_> =
        shares.map(|(t, share)| format!("{} {}", t.name, percent(share))).collect();
    let greedy = &scene.tenants[GREEDY];
    let refusal = (action == Action::Fill && greedy.is_refused).then(|| {
        let [used, quota] = [greedy.used_bytes, greedy.quota_bytes].map(|n| Bytes(n as u64));
        format!("CUDA_ERROR_OUT_OF_MEMORY at {used} of a {quota} quota")
    });
    refusal.into_iter().chain([format!("received: {}", shares.join(", "))]).collect()
}
