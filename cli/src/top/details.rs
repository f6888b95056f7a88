//! The selected row at length: its settings, its history and its processes.

use super::app::App;
use super::processes::{self, Process};
use super::subject::{Part, Subject};
use super::{chart, look};
use crate::status::words;
use gpufrac_host::snapshot::TenantStatus;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::Padding;

const TWO_CHARTS_HEIGHT: u16 = 12;
/// Beside the chart, the processes need this much.
const SIDE_BY_SIDE_WIDTH: u16 = 72;

/// Returns the first process that shows.
pub fn draw(frame: &mut Frame, area: Rect, app: &App, subject: Subject) -> usize {
    let gpu = words::gpu_title(subject.gpu);
    let (title, summary) = match subject.part {
        Part::Whole => {
            let model = subject.gpu.name.as_ref().map(|name| format!("{gpu}  {name}"));
            (model.unwrap_or(gpu), Some(subject.gpu.uuid.clone()))
        }
        Part::Unmanaged => (format!("unmanaged on {gpu}"), None),
        Part::Tenant(tenant) => (format!("{} on {gpu}", tenant.name), Some(totals(tenant))),
    };
    let summary = Line::from_iter(summary.map(|summary| look::title(&summary).dim()));
    let block = (look::frame().padding(Padding::horizontal(1)))
        .title(look::title(&title).bold())
        .title_bottom(summary.right_aligned());
    let inner = block.inner(area);
    frame.render_widget(block, area);

    let facts = subject.tenant().map(|tenant| facts(tenant, inner.width)).unwrap_or_default();
    let height = u16::try_from(facts.height()).unwrap_or(u16::MAX).min(inner.height / 3);
    let [top, rest] = Layout::vertical([Length(height), Fill(1)]).areas(inner);
    frame.render_widget(facts, top);
    let processes = Process::all_of(subject);
    let is_charted = !matches!(subject.part, Part::Unmanaged);
    let list = if is_charted && rest.height >= TWO_CHARTS_HEIGHT {
        let wanted = u16::try_from(processes.len() + 1).unwrap_or(u16::MAX).min(rest.height / 2);
        let [charts, list] = Layout::vertical([Fill(1), Length(wanted)]).spacing(1).areas(rest);
        let [left, right] = Layout::horizontal([Fill(1); 2]).spacing(3).areas(charts);
        chart::share(frame, left, app, subject);
        chart::memory(frame, right, app, subject);
        list
    } else if is_charted && rest.width >= SIDE_BY_SIDE_WIDTH {
        let [left, list] = Layout::horizontal([Fill(2), Fill(3)]).spacing(2).areas(rest);
        chart::share(frame, left, app, subject);
        list
    } else {
        rest
    };
    let owner = if matches!(subject.part, Part::Whole) { "TENANT" } else { "USER" };
    processes::draw(frame, list, &processes, owner, app.process_scroll)
}

fn totals(tenant: &TenantStatus) -> String {
    format!(
        "GPU time {} · throttled {} · refused {}",
        words::duration(tenant.gpu_seconds),
        words::duration(tenant.throttled_seconds),
        words::count(tenant.refusals)
    )
}

fn facts(tenant: &TenantStatus, width: u16) -> Text<'static> {
    let mut facts = words::obstacles(tenant);
    facts.extend(words::facts(tenant, false));
    facts.extend(words::swaps(tenant).map(|swaps| format!("swaps: {swaps}")));
    Text::from_iter(gpufrac_text::wrap_to(&facts.join(" · "), width))
}
