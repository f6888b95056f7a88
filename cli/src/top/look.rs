//! Colours, frames and small graphics. The colours are the terminal's own, so that light themes work.

use gpufrac_text::display_width;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType};

pub const RECEIVED: Color = Color::Green;
pub const BORROWED: Color = Color::Cyan;
pub const PROMISED: Color = Color::Yellow;
pub const MEMORY: Color = Color::Blue;
pub const SWAPPED: Color = Color::Magenta;
pub const WARNING: Color = Color::Yellow;
pub const ALARM: Color = Color::Red;
pub const FAINT: Color = Color::DarkGray;

/// The part of a quota from which a refusal is near.
pub const NEARLY_FULL: f64 = 0.9;
/// Less is a lease or two of noise.
pub const NOTABLE_SHARE: f64 = 0.025;

pub fn frame<'a>() -> Block<'a> {
    Block::bordered().border_type(BorderType::Rounded).border_style(FAINT)
}

/// For a frame, whose colour it would otherwise take.
pub fn title(text: &str) -> Span<'static> {
    format!(" {text} ").fg(Color::Reset)
}

/// How many of `steps` a `part` of the whole comes to.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "from 0 to `steps`")]
fn steps_of(part: f64, steps: u16) -> u16 {
    (part.clamp(0.0, 1.0) * f64::from(steps)).round() as u16
}

/// `part` of `width` is filled. Up to `mark` the empty track is solid, and beyond it the fill is borrowed.
pub fn bar(part: f64, mark: f64, colour: Color, width: u16) -> Line<'static> {
    let (filled, marked) = (steps_of(part, width), steps_of(mark, width));
    let cell = |at| match (at < filled, at < marked) {
        (true, true) => "■".fg(colour),
        (true, false) => "■".fg(BORROWED),
        (false, true) => "─".fg(FAINT),
        (false, false) => "·".fg(FAINT),
    };
    (0..width).map(cell).collect()
}

/// `part` of `width` is filled, and hollow beyond the part that is `on_card`.
pub fn memory_bar(part: f64, on_card: f64, colour: Color, width: u16) -> Line<'static> {
    let mut bar = bar(part, 1.0, colour, width);
    let held = bar.spans.iter_mut().take(steps_of(part, width).into());
    held.skip(steps_of(on_card, width).into()).for_each(|cell| *cell = "□".fg(SWAPPED));
    bar
}

/// A column for each of the `newest_first` shares, with the present on the right.
pub fn sparkline(newest_first: impl Iterator<Item = Option<f64>>, width: u16) -> Line<'static> {
    const LEVELS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
    let column = |share: Option<f64>| match share {
        None => " ".into(),
        Some(..0.005) => LEVELS[0].fg(FAINT),
        Some(share) => LEVELS[usize::from(steps_of(share, 8).max(1) - 1)].fg(RECEIVED),
    };
    let columns: Vec<_> = newest_first.take(width.into()).map(column).collect();
    Line::from_iter(columns.into_iter().rev()).right_aligned()
}

/// Loses the middle of a long name, since names often differ only at the end.
pub fn shorten(name: &str, width: u16) -> String {
    let mut characters: Vec<char> = name.chars().collect();
    let mut shown = name.to_owned();
    while display_width(&shown) > width.into() && !characters.is_empty() {
        characters.remove(characters.len() * 2 / 3);
        let (head, tail) = characters.split_at(characters.len() * 2 / 3);
        shown = head.iter().chain(&['…']).chain(tail).collect();
    }
    shown
}
