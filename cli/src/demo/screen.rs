//! Drawing the demo: in place on a terminal, and as a log anywhere else.

use super::models;
use crate::status::words;
use crate::text::{gib, percent};
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::Residence;
use gpufrac_text::{WIDTH, wrap};
use rustix::termios::{Winsize, tcgetwinsize};
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// The most lines that a scene takes, with one for the cursor.
const MAX_HEIGHT: usize = 28;
/// With fewer, the earliest steps' results make way. This fits 24 beside a status line.
const MIN_HEIGHT: usize = 23;
const BAR_CELLS: u32 = 40;
const LOG_PERIOD: Duration = Duration::from_secs(1);

/// SGR parameters.
const TENANT_COLOURS: [&str; 3] = ["36", "33", "35"];
const MODEL_COLOUR: &str = "32";
const BOLD: &str = "1";
const FAINT: &str = "2";
const ALERT: &str = "1;31";

pub struct Scene {
    pub heading: [String; 2],
    pub tenants: Vec<TenantView>,
    /// Empty until the last step.
    pub models: Vec<ModelView>,
    /// Those that have begun.
    pub steps: Vec<StepView>,
}

#[derive(Default)]
pub struct TenantView {
    pub name: &'static str,
    pub kernels: &'static str,
    pub promised: f64,
    pub received: f64,
    pub is_idle: bool,
    /// As the tenant's own `cuMemGetInfo` has them.
    pub used_bytes: usize,
    pub quota_bytes: usize,
    pub is_refused: bool,
}

pub struct ModelView {
    pub name: &'static str,
    pub held: Bytes,
    pub residence: Residence,
}

impl ModelView {
    fn place(&self) -> &'static str {
        words::residence(self.residence).unwrap_or("on the card")
    }
}

pub struct StepView {
    /// With its number.
    pub title: String,
    /// Empty until it is over.
    pub results: Vec<String>,
}

pub enum Screen {
    Terminal(Pen),
    Log { steps_announced: usize, last_line: Instant },
}

impl Screen {
    pub fn open(scene: &Scene) -> io::Result<Self> {
        if let Some(height) = room_to_draw() {
            // Scroll now, so that the saved place stays put while we draw below it.
            print(&format!("{}\x1b[{}A\x1b7", "\n".repeat(height - 1), height - 1))?;
            let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
            return Ok(Self::Terminal(Pen { has_colour, height }));
        }
        let tenants = scene.tenants.iter().map(|tenant| {
            let (promised, quota) = (percent(tenant.promised), Bytes(tenant.quota_bytes as u64));
            format!("  {:<9} promised {promised} and {quota}; {}", tenant.name, tenant.kernels)
        });
        for line in scene.heading.iter().cloned().chain(tenants) {
            print(&(wrap(&line, "", "            ").join("\n") + "\n"))?;
        }
        Ok(Self::Log { steps_announced: 0, last_line: Instant::now() })
    }

    pub fn show(&mut self, scene: &Scene) -> io::Result<()> {
        let step = scene.steps.last().expect("a step has begun");
        match self {
            Self::Terminal(pen) => {
                print(&format!("\x1b8{}\x1b[K\n\x1b[J", pen.scene(scene).join("\x1b[K\n")))
            }
            Self::Log { steps_announced, last_line } if *steps_announced < scene.steps.len() => {
                (*steps_announced, *last_line) = (scene.steps.len(), Instant::now());
                print(&format!("\n{}\n", step.title))
            }
            Self::Log { .. } if !step.results.is_empty() => {
                step.results.iter().try_for_each(|result| print(&format!("   {result}\n")))
            }
            Self::Log { last_line, .. } if last_line.elapsed() >= LOG_PERIOD => {
                *last_line = Instant::now();
                let share = |t: &TenantView| format!("  {} {:>6}", t.name, percent(t.received));
                let place = |model: &ModelView| format!("  {} {}", model.name, model.place());
                let line: String = match scene.models.is_empty() {
                    true => scene.tenants.iter().map(share).collect(),
                    false => scene.models.iter().map(place).collect(),
                };
                print(&format!("   {line}\n"))
            }
            Self::Log { .. } => Ok(()),
        }
    }
}

/// In one write, so that a frame doesn't flicker.
fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// The lines to use, if it is a terminal that has enough.
fn room_to_draw() -> Option<usize> {
    let Winsize { ws_row, ws_col, .. } = tcgetwinsize(io::stdout()).ok()?;
    let fits = usize::from(ws_col) >= WIDTH && usize::from(ws_row) >= MIN_HEIGHT;
    std::env::var_os("TERM").filter(|term| fits && term != "dumb")?;
    Some(MAX_HEIGHT.min(ws_row.into()))
}

pub struct Pen {
    has_colour: bool,
    height: usize,
}

impl Pen {
    fn styled(&self, style: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[m") } else { text.into() }
    }

    fn scene(&self, scene: &Scene) -> Vec<String> {
        let [title, source] = &scene.heading;
        // Cut, because a wrapped line would push the rest down.
        let source = source.chars().take(WIDTH - 1).collect();
        let mut lines = vec![self.styled(BOLD, title), source, String::new()];
        for (tenant, colour) in scene.tenants.iter().zip(TENANT_COLOURS) {
            lines.extend(self.tenant(tenant, colour));
        }
        lines.extend(scene.models.iter().map(|model| self.model(model)));
        lines.push(String::new());
        let wanted: usize = scene.steps.iter().map(|step| 1 + step.results.len()).sum();
        let mut excess = (lines.len() + wanted + 1).saturating_sub(self.height);
        for StepView { title, results } in &scene.steps {
            lines.push(if results.is_empty() { self.styled(BOLD, title) } else { title.clone() });
            lines.extend(results.iter().skip(excess).map(|result| format!("   {result}")));
            excess = excess.saturating_sub(results.len());
        }
        lines
    }

    fn tenant(&self, tenant: &TenantView, colour: &str) -> [String; 3] {
        /// More than a window's noise.
        const BORROWING_MARGIN: f64 = 0.05;
        let is_borrowing = tenant.received > tenant.promised + BORROWING_MARGIN;
        let activity = match (tenant.is_idle, is_borrowing) {
            (true, _) => "idle",
            (false, true) => "borrows",
            (false, false) => "",
        };
        let used = tenant.used_bytes as f64 / tenant.quota_bytes.max(1) as f64;
        [
            format!(
                "{} {}",
                self.styled(&format!("{BOLD};{colour}"), &format!("{:<9}", tenant.name)),
                self.styled(FAINT, tenant.kernels)
            ),
            format!(
                "  time    {} {:>6} promised {:.0}% {}",
                self.bar(tenant.received, Some(tenant.promised), colour),
                percent(tenant.received),
                tenant.promised * 100.0,
                self.styled(BOLD, activity)
            ),
            format!(
                "  memory  {} {:>5.1} of {:.1} GiB {}",
                self.bar(used, None, colour),
                gib(tenant.used_bytes as u64),
                gib(tenant.quota_bytes as u64),
                self.styled(ALERT, if tenant.is_refused { " refused" } else { "" })
            ),
        ]
    }

    /// Its bar is the part of the models' room that it takes.
    fn model(&self, model: &ModelView) -> String {
        let is_out = model.residence == Residence::SwappedOut;
        let taken = if is_out { 0.0 } else { model.held.0 as f64 / models::ROOM.0 as f64 };
        format!(
            "{} {} {:>5.1} GiB {}",
            self.styled(&format!("{BOLD};{MODEL_COLOUR}"), &format!("{:<9}", model.name)),
            self.bar(taken, None, MODEL_COLOUR),
            gib(model.held.0),
            self.styled(BOLD, model.place())
        )
    }

    /// With a `mark`, a thick bar with an upright in the cell after that value; else a thin one.
    fn bar(&self, value: f64, mark: Option<f64>, colour: &str) -> String {
        let cells = |part: f64| (part * f64::from(BAR_CELLS)).round();
        let cell = |index: u32| match f64::from(index) {
            index if mark.map(cells) == Some(index) => self.styled(BOLD, "┃"),
            index if index < cells(value) => {
                self.styled(colour, if mark.is_some() { "█" } else { "━" })
            }
            _ => self.styled(FAINT, if mark.is_some() { "·" } else { "─" }),
        };
        (0..BAR_CELLS).map(cell).collect()
    }
}
