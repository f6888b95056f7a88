//! Dividing the terminal among the parts.

use super::app::{App, Order, View};
use super::look::{self, ALARM, WARNING};
use super::{details, list};
use crate::status::words;
use gpufrac_host::snapshot::Snapshot;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::{Padding, Paragraph, Wrap};

/// With less, the details show only when asked for.
const DETAILS_HEIGHT: u16 = 8;

const HELP: &[(&str, &str)] = &[
    ("GOT, RECEIVED", "The part of the GPU's time that the tenant had just now."),
    ("DUE, PROMISED", "Its guaranteed part. `rest` is what the others leave."),
    ("BORROW, BORROWED", "What it had beyond that, from time that others left idle."),
    ("WAIT, THROTTLED", "The part of the time for which its launches were held."),
    ("GPU TIME", "■ received, in cyan where borrowed. ─ promised, unused."),
    ("IDLE", "For how long it has had no GPU work."),
    ("to grant, kept", "The largest free quota; `kept` for a job in the queue."),
    ("MEMORY, GiB", "What it holds against its quota. Red from 90%."),
    ("HISTORY", "The share received, one column for each sample."),
    ("unmanaged", "Processes on the GPU that gpufrac doesn't limit."),
    ("-", "No reading."),
];
const SWAP_HELP: (&str, &str) =
    ("OUT, SWAPPED", "The GiB that are swapped out, which its bar shows as □.");
const KEYS_HELP: &[(&str, &str)] = &[
    ("", ""),
    ("↑ ↓  j k", "Select a row. Also PgUp, PgDn, Home and End."),
    ("Tab", "Go to the next GPU."),
    ("Enter", "Give the details the whole screen; ↑ ↓ scroll processes."),
    ("s", "Sort by name, by share received or by memory."),
    ("q, Ctrl-C", "Quit."),
];

pub fn draw(frame: &mut Frame, app: &mut App) {
    let warning = warning(app, frame.area().width);
    let warning_height = warning.height().try_into().unwrap_or(u16::MAX);
    let [top, notice, body, bottom] =
        Layout::vertical([Length(1), Length(warning_height), Fill(1), Length(1)])
            .areas(frame.area());
    frame.render_widget(heading(app.snapshot.as_ref()), top);
    frame.render_widget(warning, notice);
    frame.render_widget(keys(app), bottom);
    match (app.view, app.selected()) {
        (View::Help, _) => help(frame, body, app.has_swapping()),
        (View::Details, Some(subject)) => {
            app.process_scroll = details::draw(frame, body, app, subject);
        }
        (View::List, Some(subject)) => {
            let rows = list::rows(app, body.width);
            let wanted = u16::try_from(rows.len() + 1).unwrap_or(u16::MAX);
            // The list comes first: the details get only what it leaves.
            let has_room = body.height.saturating_sub(wanted) >= DETAILS_HEIGHT;
            let height = if has_room { wanted } else { body.height };
            let [upper, lower] = Layout::vertical([Length(height), Fill(1)]).areas(body);
            details::draw(frame, lower, app, subject);
            app.list_scroll = list::draw(frame, upper, app, &rows);
        }
        (_, None) if app.snapshot.is_some() => frame.render_widget(words::NO_GPUS, body),
        (_, None) => {}
    }
}

fn heading(snapshot: Option<&Snapshot>) -> Line<'static> {
    let name = " gpufrac ".bold().reversed();
    let Some(snapshot) = snapshot else { return Line::from_iter([name, " reading…".dim()]) };
    let tenants = || snapshot.gpus.iter().flat_map(|gpu| &gpu.tenants);
    let counts = [
        (snapshot.gpus.len(), "GPU", "GPUs"),
        (tenants().count(), "tenant", "tenants"),
        (tenants().map(|tenant| tenant.processes.len()).sum(), "process", "processes"),
    ];
    let counts = counts.map(|(n, one, many)| format!("{n} {}", if n == 1 { one } else { many }));
    let waiting = snapshot.queue.as_ref().map(Vec::len).filter(|count| *count > 0);
    let waiting = waiting.map(|count| format!(", {count} waiting")).unwrap_or_default();
    let daemon = format!(" · {}", words::daemon(snapshot));
    let counts = format!(" {}", counts.join(", "));
    Line::from_iter([name, counts.into(), waiting.fg(WARNING), daemon.dim()])
}

fn warning(app: &App, width: u16) -> Text<'static> {
    let stale = app.error.as_ref().map(|error| (format!("Not up to date: {error}"), ALARM));
    let no_nvml = app.snapshot.as_ref().and_then(words::nvml_caution).map(|text| (text, WARNING));
    let Some((text, colour)) = stale.or(no_nvml) else { return Text::default() };
    Text::from_iter(gpufrac_text::wrap_to(&text, width)).fg(colour)
}

fn keys(app: &App) -> Line<'static> {
    let order = match app.order {
        Order::Name => "sort: name",
        Order::Share => "sort: share",
        Order::Memory => "sort: memory",
    };
    let keys = match app.view {
        View::List => &[
            ("↑↓", "select"),
            ("Tab", "next GPU"),
            ("Enter", "details"),
            ("s", order),
            ("?", "help"),
        ][..],
        View::Details => &[("↑↓", "scroll"), ("Tab", "next GPU"), ("Enter", "back"), ("?", "help")],
        View::Help => &[("Esc", "back")],
    };
    let spans = |(key, job): &(&str, &str)| [format!(" {key}").bold(), format!(" {job} ").dim()];
    keys.iter().chain(&[("q", "quit")]).flat_map(spans).collect()
}

fn help(frame: &mut Frame, area: Rect, has_swapping: bool) {
    let entries = HELP.iter().chain(has_swapping.then_some(&SWAP_HELP)).chain(KEYS_HELP);
    let line = |(term, meaning): &(&str, &'static str)| {
        Line::from_iter([format!("{term:18}").bold(), Span::raw(*meaning)])
    };
    let block = look::frame().title(look::title("Help").bold()).padding(Padding::horizontal(1));
    let text = Paragraph::new(Text::from_iter(entries.map(line))).wrap(Wrap { trim: false });
    frame.render_widget(text.block(block), area);
}
