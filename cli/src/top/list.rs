//! The list of GPUs, tenants and waiting jobs.

use super::app::App;
use super::columns::{Column, aligned, cell, columns, gib, percent, short_age};
use super::look::{self, FAINT, WARNING};
use super::subject::{Part, Subject};
use crate::status::words;
use gpufrac_host::snapshot::QueuedJob;
use gpufrac_policy::Bytes;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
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
