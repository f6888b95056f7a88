//! The table of a row's processes.

use super::look::{self, SWAPPED, WARNING};
use super::subject::{Part, Subject};
use crate::status::words::{self, MISSING};
use gpufrac_policy::Bytes;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};

pub struct Process<'a> {
    pid: u32,
    /// Its tenant where several tenants' are listed, and otherwise its user.
    owner: Span<'a>,
    used_bytes: Option<u64>,
    command: Option<String>,
    whereabouts: Option<String>,
}

impl<'a> Process<'a> {
    pub fn all_of(Subject { gpu, part }: Subject<'a>) -> Vec<Self> {
        let (tenants, unmanaged) = match part {
            Part::Whole => (&gpu.tenants[..], gpu.unmanaged.as_deref()),
            Part::Tenant(tenant) => (std::slice::from_ref(tenant), None),
            Part::Unmanaged => (&[][..], gpu.unmanaged.as_deref()),
        };
        let owner = move |tenant: Span<'a>, user: Option<&'a str>| match part {
            Part::Whole => tenant,
            _ => user.unwrap_or(MISSING).into(),
        };
        let members = tenants.iter().flat_map(|tenant| {
            tenant.processes.iter().map(move |process| Self {
                pid: words::pid(process),
                owner: owner(Span::raw(&tenant.name), process.user.as_deref()),
                used_bytes: Some(process.used_bytes),
                command: command(process.command_line.as_deref(), process.command.as_deref()),
                whereabouts: process.swap.and_then(words::whereabouts),
            })
        });
        let others = unmanaged.into_iter().flatten().map(|process| Self {
            pid: process.pid,
            owner: owner("unmanaged".fg(WARNING).italic(), process.user.as_deref()),
            used_bytes: process.used_bytes,
            command: command(process.command_line.as_deref(), process.command.as_deref()),
            whereabouts: None,
        });
        members.chain(others).collect()
    }
}

fn command(arguments: Option<&[String]>, name: Option<&str>) -> Option<String> {
    arguments.map(words::command_line).or(name.map(String::from))
}

/// Returns the first one that shows.
pub fn draw(frame: &mut Frame, area: Rect, all: &[Process], owner: &str, scroll: usize) -> usize {
    if all.is_empty() {
        frame.render_widget("No processes.".dim(), area);
        return 0;
    }
    let room = usize::from(area.height.saturating_sub(1));
    let scroll = scroll.min(all.len().saturating_sub(room));
    let widest = all.iter().map(|process| process.owner.width()).fold(owner.len(), usize::max);
    let width = u16::try_from(widest).unwrap_or(u16::MAX).min(area.width / 3);
    let right = |text: String| Line::from(text).right_aligned();
    let rows = all.iter().skip(scroll).take(room).map(|process| {
        // It comes first, since a narrow pane cuts the line short.
        let whereabouts = process.whereabouts.iter().map(|it| format!("{it}: ").fg(SWAPPED));
        Row::new([
            right(process.pid.to_string()),
            Line::styled(look::shorten(&process.owner.content, width), process.owner.style),
            right(process.used_bytes.map_or(MISSING.into(), |bytes| Bytes(bytes).to_string())),
            whereabouts.chain([process.command.as_deref().unwrap_or(MISSING).into()]).collect(),
        ])
    });
    let headings = [right("PID".into()), owner.into(), right("MEMORY".into()), "COMMAND".into()];
    let table = Table::new(rows, [Length(7), Length(width), Length(10), Fill(1)]);
    frame.render_widget(table.header(Row::new(headings).bold()), area);
    let hidden = all.len().saturating_sub(scroll + room);
    if hidden > 0 {
        let heading = area.rows().next().unwrap_or_default();
        frame.render_widget(Line::from(format!("↓{hidden}").dim()).right_aligned(), heading);
    }
    scroll
}
