//! The columns of a tenant's row, and what each shows.

use super::app::App;
use super::look::{
    self, ALARM, BORROWED, FAINT, MEMORY, NEARLY_FULL, NOTABLE_SHARE, RECEIVED, SWAPPED, WARNING,
};
use super::subject::{Part, Subject};
use crate::status::words::{self, MISSING};
use ratatui::layout::Constraint;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

#[derive(Clone, Copy)]
pub enum Column {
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
pub fn columns(width: u16, has_swapping: bool) -> Vec<(Column, &'static str, Constraint)> {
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

pub fn aligned(column: Column, text: Line) -> Line {
    match column {
        Column::Name | Column::User | Column::ShareBar | Column::MemoryBar | Column::Command => {
            text
        }
        _ => text.right_aligned(),
    }
}

pub fn cell(column: Column, subject: Subject, app: &App, width: u16) -> Line<'static> {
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
pub fn short_age(seconds: f64) -> String {
    words::age(seconds).replace(" min", "m").replace(' ', "")
}

/// In four columns.
pub fn percent(share: f64) -> String {
    let places = usize::from((0.0005..0.0995).contains(&share));
    format!("{:.places$}%", share * 100.0)
}

/// In four columns.
pub fn gib(bytes: Option<u64>) -> String {
    let Some(gib) = bytes.map(crate::text::gib) else {
        return MISSING.into();
    };
    let places = usize::from(gib < 99.95);
    format!("{gib:.places$}")
}
