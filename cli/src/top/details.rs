//! The selected row at length: its settings, its history and its processes.

use super::app::App;
use super::history::Point;
use super::look::{self, FAINT, PROMISED, RECEIVED, WARNING};
use super::subject::{Part, Subject};
use crate::status::words::{self, MISSING};
use gpufrac_daemon::snapshot::TenantStatus;
use gpufrac_policy::Bytes;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::canvas::{self, Canvas, Points};
use ratatui::widgets::{Padding, Row, Table};

/// Beside the chart, the processes need this much.
const SIDE_BY_SIDE_WIDTH: u16 = 72;

/// Returns the first process that shows.
pub fn draw(frame: &mut Frame, area: Rect, app: &App, subject: Subject) -> usize {
    let gpu = words::gpu_title(subject.gpu);
    let (title, summary) = match subject.part {
        Part::Whole => (gpu, Some(subject.gpu.uuid.clone())),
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
    let [left, right] = match subject.promised() {
        Some(_) if rest.height >= 16 => Layout::vertical([Fill(2), Fill(3)]).spacing(1),
        Some(_) if rest.width >= SIDE_BY_SIDE_WIDTH => {
            Layout::horizontal([Fill(2), Fill(3)]).spacing(2)
        }
        _ => Layout::vertical([Length(0), Fill(1)]),
    }
    .areas(rest);
    chart(frame, left, app, subject);
    processes(frame, right, subject, app.process_scroll)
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
    let facts = words::facts(tenant).join(" · ");
    textwrap::wrap(&facts, usize::from(width).max(1)).into_iter().map(String::from).collect()
}

fn chart(frame: &mut Frame, area: Rect, app: &App, subject: Subject) {
    let [heading, rest] = Layout::vertical([Length(1), Fill(1)]).areas(area);
    let [axis, plot] = Layout::horizontal([Length(5), Fill(1)]).areas(rest);
    // Braille has two dots across a cell.
    let samples = plot.width * 2;
    let seconds = (app.interval * samples.into()).as_secs_f64();
    let legend = ["received".fg(RECEIVED), " ".into(), "promised".fg(PROMISED)];
    frame.render_widget(Line::from_iter(legend), heading);
    frame.render_widget(Line::from(format!("{seconds:.0} s").dim()).right_aligned(), heading);
    for (label, line) in [("100%", axis.rows().next()), ("  0%", axis.rows().next_back())] {
        frame.render_widget(label.fg(FAINT), line.unwrap_or_default());
    }
    let points = |of: fn(Point) -> Option<f64>| -> Vec<_> {
        let aged = app.history.of(subject).zip(0..samples);
        aged.filter_map(|(point, age)| Some((-f64::from(age), of(point)?))).collect()
    };
    let (received, promised) = (points(|point| point.received), points(|point| point.promised));
    let canvas = Canvas::default()
        .marker(Marker::Braille)
        .x_bounds([1.0 - f64::from(samples), 0.0])
        .y_bounds([0.0, 1.0])
        .paint(|context| {
            for &(x, y) in &received {
                context.draw(&canvas::Line::new(x, 0.0, x, y, RECEIVED));
            }
            context.layer();
            context.draw(&Points { coords: &promised, color: PROMISED });
        });
    frame.render_widget(canvas, plot);
}

fn processes(frame: &mut Frame, area: Rect, subject: Subject, scroll: usize) -> usize {
    let gpu = subject.gpu;
    let (tenants, unmanaged) = match subject.part {
        Part::Whole => (&gpu.tenants[..], gpu.unmanaged.as_deref()),
        Part::Tenant(tenant) => (std::slice::from_ref(tenant), None),
        Part::Unmanaged => (&[][..], gpu.unmanaged.as_deref()),
    };
    let shows_tenants = matches!(subject.part, Part::Whole);
    let members = tenants.iter().flat_map(|tenant| {
        tenant.processes.iter().map(move |process| {
            let user = process.user.as_deref().unwrap_or(MISSING);
            let owner = if shows_tenants { &tenant.name } else { user };
            let pid = process.local_pid.unwrap_or(process.pid);
            (pid, Span::raw(owner), Some(process.used_bytes), &process.command)
        })
    });
    let others = unmanaged.into_iter().flatten().map(|process| {
        let user = process.user.as_deref().unwrap_or(MISSING);
        let owner = if shows_tenants { "unmanaged".fg(WARNING).italic() } else { user.into() };
        (process.pid, owner, process.used_bytes, &process.command)
    });
    let all: Vec<_> = members.chain(others).collect();
    if all.is_empty() {
        frame.render_widget("No processes.".dim(), area);
        return 0;
    }
    let room = usize::from(area.height.saturating_sub(1));
    let scroll = scroll.min(all.len().saturating_sub(room));
    let right = |text: String| Line::from(text).right_aligned();
    let rows = all.iter().skip(scroll).take(room).map(|(pid, owner, used_bytes, command)| {
        Row::new([
            right(pid.to_string()),
            owner.clone().into(),
            right(used_bytes.map_or(MISSING.into(), |bytes| Bytes(bytes).to_string())),
            command.as_deref().unwrap_or(MISSING).into(),
        ])
    });
    let owner = if shows_tenants { "TENANT" } else { "USER" };
    let headings = [right("PID".into()), owner.into(), right("MEMORY".into()), "COMMAND".into()];
    let table = Table::new(rows, [Length(7), Fill(1), Length(9), Fill(1)]);
    frame.render_widget(table.header(Row::new(headings).bold()), area);
    let hidden = all.len().saturating_sub(scroll + room);
    if hidden > 0 {
        let more = right(format!("+{hidden}")).fg(Color::Reset).dim();
        frame.render_widget(more, Rect { height: area.height.min(1), ..area });
    }
    scroll
}
