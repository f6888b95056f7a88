//! The list of GPUs and tenants.

use super::app::App;
use super::look::{
    self, ALARM, BORROWED, FAINT, MEMORY, NEARLY_FULL, NOTABLE_SHARE, RECEIVED, SWAPPED, WARNING,
};
use super::subject::{Part, Subject};
use crate::status::words::{self, MISSING};
use gpufrac_host::snapshot::QueuedJob;
use gpufrac_policy::Bytes;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Scrollbar, ScrollbarState};

pub enum Row<'a> {
    /// A whole GPU's row is the top of its frame.
    Subject(Subject<'a>),
    Note(String),
    QueueTitle(usize),
    Waiting(&'a QueuedJob),
    /// The bottom of the last frame.
    End,
}

#[derive(Clone, Copy)]
enum Column {
    Name,
    User,
    ShareBar,
    Received,
    Promised,
    Limit,
    Borrowed,
    Throttled,
    Idle,
    MemoryBar,
    Memory,
    SwappedOut,
    Refused,
    History,
    Command,
}

/// Each with its heading and width. A narrow terminal gets fewer, and shorter headings.
fn columns(width: u16, has_swapping: bool) -> Vec<(Column, &'static str, Constraint)> {
    use Constraint::{Fill, Length};
    let is_wide = width >= 160;
    let either = |column, wide: &'static str, narrow: &'static str, least: u16| {
        let heading = if is_wide { wide } else { narrow };
        (column, heading, Length(least.max(heading.len().try_into().unwrap_or(least))))
    };
    let all = [
        (0, (Column::Name, "TENANT", Fill(7))),
        (64, (Column::User, "USER", Fill(4))),
        (if has_swapping { 85 } else { 80 }, (Column::ShareBar, "GPU TIME", Length(8))),
        (0, either(Column::Received, "RECEIVED", "GOT", 4)),
        (0, either(Column::Promised, "PROMISED", "DUE", 4)),
        (130, (Column::Limit, "LIMIT", Length(5))),
        (100, either(Column::Borrowed, "BORROWED", "BORROW", 0)),
        (90, either(Column::Throttled, "THROTTLED", "WAIT", 0)),
        (44, (Column::Idle, "IDLE", Length(4))),
        (100, (Column::MemoryBar, "MEMORY", Fill(4))),
        (0, (Column::Memory, "GiB", Length(11))),
        (if has_swapping { 56 } else { u16::MAX }, either(Column::SwappedOut, "SWAPPED", "OUT", 4)),
        (130, (Column::Refused, "REFUSED", Length(7))),
        (115, (Column::History, "HISTORY", Fill(4))),
        (72, (Column::Command, "COMMAND", Fill(9))),
    ];
    all.into_iter().filter(|(least, _)| width >= *least).map(|(_, column)| column).collect()
}

pub fn rows(app: &App, width: u16) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for gpu in app.snapshot.iter().flat_map(|snapshot| &snapshot.gpus) {
        rows.extend(Subject::all_on(gpu).map(Row::Subject));
        let error = gpu.error.iter().map(|error| format!("Unreadable: {error}"));
        for note in error.chain(words::cautions(gpu).map(String::from)) {
            let lines = gpufrac_text::wrap_to(&note, width.saturating_sub(4));
            rows.extend(lines.into_iter().map(Row::Note));
        }
    }
    let queue = app.snapshot.as_ref().and_then(|it| it.queue.as_deref()).unwrap_or_default();
    rows.extend((!queue.is_empty()).then_some(Row::QueueTitle(queue.len())));
    rows.extend(queue.iter().map(Row::Waiting));
    rows.push(Row::End);
    rows
}

/// Returns the first row that shows.
pub fn draw(frame: &mut Frame, area: Rect, app: &App, rows: &[Row]) -> usize {
    let [headings, body] = Layout::vertical([1.into(), Constraint::Fill(1)]).areas(area);
    let columns = columns(area.width, app.has_swapping());
    let layout = Layout::horizontal(columns.iter().map(|(.., width)| width)).spacing(1);
    let cells = |line: Rect| layout.split(line.inner(Margin::new(2, 0)));
    for ((column, heading, _), cell) in columns.iter().zip(&*cells(headings)) {
        frame.render_widget(aligned(*column, heading.bold().into()), *cell);
    }

    let selected = app.selected().map(Subject::key);
    let is_selected = |row: &Row| matches!(row, Row::Subject(s) if Some(s.key()) == selected);
    let at = rows.iter().position(is_selected).unwrap_or(0);
    let height = usize::from(body.height);
    // A row either side stays in view, so the title and the notes around the selection do.
    let scroll = app.list_scroll.min(at.saturating_sub(1)).max((at + 2).saturating_sub(height));
    let is_last = !rows[at + 1..].iter().any(|row| matches!(row, Row::Subject(_)));
    // The last frame's bottom isn't worth a scroll.
    let most = (rows.len() - 1).saturating_sub(height);
    let scroll = if is_last { most } else { scroll.min(most) }.min(at);

    for ((index, row), line) in rows.iter().enumerate().skip(scroll).zip(body.rows()) {
        frame.render_widget(look::frame().borders(Borders::LEFT | Borders::RIGHT), line);
        match row {
            Row::Subject(subject @ Subject { part: Part::Whole, .. }) => {
                rule(frame, line, if index == 0 { "╭╮" } else { "├┤" });
                title(frame, line, *subject, index == at);
            }
            Row::QueueTitle(count) => {
                rule(frame, line, "├┤");
                let title = look::title(&format!("Queue: {count} waiting")).bold();
                frame.render_widget(title, line.inner(Margin::new(1, 0)));
            }
            Row::Waiting(job) => waiting(frame, line.inner(Margin::new(2, 0)), job),
            Row::End => rule(frame, line, "╰╯"),
            Row::Note(note) => {
                frame.render_widget(note.as_str().fg(WARNING), line.inner(Margin::new(2, 0)));
            }
            Row::Subject(subject) => {
                for ((column, ..), cell) in columns.iter().zip(&*cells(line)) {
                    let mut text = aligned(*column, self::cell(*column, *subject, app, cell.width));
                    if index == at && matches!(column, Column::Name) {
                        text = text.reversed();
                    }
                    frame.render_widget(text, *cell);
                }
            }
        }
        if index == at {
            frame.render_widget("▸".bold(), line.inner(Margin::new(1, 0)));
        }
    }
    if most > 0 {
        let mut state = ScrollbarState::new(most + 1).position(scroll);
        let scrollbar = Scrollbar::default().track_symbol(None).thumb_symbol("┃");
        frame.render_stateful_widget(scrollbar, body, &mut state);
    }
    scroll
}

fn rule(frame: &mut Frame, line: Rect, corners: &str) {
    let middle = "─".repeat(usize::from(line.width.saturating_sub(2)));
    let text: String = corners.chars().map(String::from).collect::<Vec<_>>().join(&middle);
    frame.render_widget(text.fg(FAINT), line);
}

/// A GPU's totals. Its power and its model follow as far as they fit.
fn title(frame: &mut Frame, line: Rect, subject: Subject, is_selected: bool) {
    let (gpu, (used, size)) = (subject.gpu, subject.memory_bytes());
    let out = subject.swapped_out_bytes().filter(|bytes| *bytes > 0);
    let free = gpu.grantable_bytes.map(|bytes| {
        format!("{} {}", Bytes(bytes), if gpu.is_awaited { "kept" } else { "to grant" })
    });
    let facts = [
        subject.received().map(|share| format!("{} busy", percent(share))),
        Some(format!("{} / {} GiB", gib(used), gib(size))),
        out.map(|bytes| format!("{} out", gib(Some(bytes)))),
        free,
        words::power(gpu),
    ];
    let name = words::gpu_title(gpu).fg(Color::Reset).bold();
    let facts = look::title(&Vec::from_iter(facts.into_iter().flatten()).join(" · "));
    let left = Line::from_iter([
        " ".into(),
        if is_selected { name.reversed() } else { name },
        " ".into(),
        facts,
    ]);
    let area = line.inner(Margin::new(1, 0));
    let model = gpu.name.as_deref().map(look::title);
    let model = model.filter(|model| left.width() + model.width() < area.width.into());
    frame.render_widget(
        Block::new().title(left).title(Line::from_iter(model).right_aligned()),
        area,
    );
}

fn waiting(frame: &mut Frame, line: Rect, job: &QueuedJob) {
    use Constraint::{Fill, Length};
    let [name, user, waited, wants, command] =
        Layout::horizontal([Fill(7), Fill(4), Length(4), Fill(15), Fill(9)]).spacing(1).areas(line);
    let asks = format!("for {}: {}", crate::queue::waiting_for(job), job.request.summary());
    let text = |text: &str, area: Rect| words::cut(text, area.width.into());
    frame.render_widget(look::shorten(&job.name, name.width), name);
    frame.render_widget(text(&job.user, user), user);
    frame.render_widget(Line::from(short_age(job.waited_seconds)).right_aligned(), waited);
    frame.render_widget(text(&asks, wants).fg(WARNING), wants);
    let arguments = job.command_line.as_deref().map(words::job_command);
    frame.render_widget(text(&arguments.unwrap_or_default(), command), command);
}

fn aligned(column: Column, text: Line) -> Line {
    match column {
        Column::Name | Column::User | Column::ShareBar | Column::MemoryBar | Column::Command => {
            text
        }
        _ => text.right_aligned(),
    }
}

fn cell(column: Column, subject: Subject, app: &App, width: u16) -> Line<'static> {
    let tenant = subject.tenant();
    let (used, quota) = subject.memory_bytes();
    let fullness = subject.fullness();
    let is_nearly_full = fullness.is_some_and(|part| part >= NEARLY_FULL);
    // What doesn't apply, or is too small to matter, is left blank so that the rest stands out.
    let notable = |share: Option<f64>| share.filter(|share| *share >= NOTABLE_SHARE).map(percent);
    let text = match column {
        Column::Name => {
            Some(Span::styled(look::shorten(subject.name(), width), name_style(subject)))
        }
        Column::User => {
            tenant.and_then(words::users).map(|users| words::cut(&users, width.into()).into())
        }
        Column::Idle => tenant.and_then(|tenant| match tenant.idle_seconds {
            None => Some(MISSING.into()),
            Some(_) => words::idle_seconds(tenant).map(|idle| short_age(idle).fg(WARNING)),
        }),
        Column::Command => {
            tenant.and_then(words::command).map(|it| words::cut(&it, width.into()).into())
        }
        Column::ShareBar => {
            let Some(promised) = subject.promised() else { return Line::default() };
            return look::bar(subject.received().unwrap_or(0.0), promised, RECEIVED, width);
        }
        Column::Received => Some(subject.received().map_or(MISSING.into(), percent).bold()),
        Column::Promised if tenant.is_some_and(words::has_no_share) => Some(words::REST.dim()),
        Column::Promised => Some(subject.promised().map_or(MISSING.into(), percent).into()),
        Column::Limit => {
            tenant.and_then(|t| t.settings.compute_limit.value).map(|limit| percent(limit).into())
        }
        Column::Borrowed => notable(tenant.and_then(|tenant| tenant.borrowed_share))
            .map(|borrowed| format!("+{borrowed}").fg(BORROWED)),
        Column::Throttled => {
            notable(tenant.and_then(|tenant| tenant.throttled_share)).map(|part| part.fg(WARNING))
        }
        Column::MemoryBar => {
            let colour = if is_nearly_full { ALARM } else { MEMORY };
            let on_card =
                tenant.map(|it| it.on_card_bytes() as f64 / quota.unwrap_or(0).max(1) as f64);
            let bar = |part| look::memory_bar(part, on_card.unwrap_or(part), colour, width);
            return fullness.map(bar).unwrap_or_default();
        }
        Column::Memory => {
            let text = match subject.part {
                Part::Unmanaged => format!("{}{:7}", gib(used), ""),
                _ => format!("{} / {:>4}", gib(used), gib(quota)),
            };
            Some(if is_nearly_full { text.fg(ALARM) } else { text.into() })
        }
        Column::SwappedOut => subject
            .swapped_out_bytes()
            .map(|bytes| gib(Some(bytes)).fg(if bytes > 0 { SWAPPED } else { FAINT })),
        Column::Refused => {
            tenant.filter(|t| t.refusals > 0).map(|tenant| words::count(tenant.refusals).fg(ALARM))
        }
        Column::History => {
            return look::sparkline(app.history.of(subject).map(|point| point.received), width);
        }
    };
    Line::from_iter(text)
}

fn name_style(subject: Subject) -> Style {
    match subject.part {
        Part::Unmanaged => Style::new().fg(WARNING).italic(),
        Part::Tenant(tenant) if tenant.processes.is_empty() => Style::new().dim(),
        _ => Style::new(),
    }
}

/// In four columns.
fn short_age(seconds: f64) -> String {
    words::age(seconds).replace(" min", "m").replace(' ', "")
}

/// In four columns.
fn percent(share: f64) -> String {
    let places = usize::from((0.0005..0.0995).contains(&share));
    format!("{:.places$}%", share * 100.0)
}

/// In four columns.
fn gib(bytes: Option<u64>) -> String {
    let Some(gib) = bytes.map(crate::text::gib) else {
        return MISSING.into();
    };
    let places = usize::from(gib < 99.95);
    format!("{gib:.places$}")
}
