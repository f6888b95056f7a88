//! A row's history, as charts from 0 to 100%.

use super::app::App;
use super::history::Point;
use super::look::{ALARM, BORROWED, FAINT, MEMORY, NEARLY_FULL, NOTABLE_SHARE, PROMISED, RECEIVED};
use super::subject::Subject;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::canvas::{self, Canvas};

/// Part of one sample's column, from a lower value to a higher. Later ones colour the cell.
type Stroke = Option<(f64, f64, Color)>;

pub fn share(frame: &mut Frame, area: Rect, app: &App, subject: Subject) {
    let legend = Line::from_iter(["received ".fg(RECEIVED), "promised".fg(PROMISED)]);
    let can_borrow = subject.tenant().is_some();
    draw(frame, area, app, subject, legend, |Point { received, promised, .. }| {
        let excess = received.zip(promised).filter(|(got, due)| got - due >= NOTABLE_SHARE);
        [
            promised.map(|promised| (promised, promised, PROMISED)),
            received.map(|received| (0.0, received, RECEIVED)),
            excess.filter(|_| can_borrow).map(|(got, due)| (due, got, BORROWED)),
        ]
    });
}

pub fn memory(frame: &mut Frame, area: Rect, app: &App, subject: Subject) {
    draw(frame, area, app, subject, "memory".fg(MEMORY).into(), |Point { fullness, .. }| {
        let excess = fullness.filter(|part| *part >= NEARLY_FULL);
        [fullness.map(|part| (0.0, part, MEMORY)), excess.map(|part| (NEARLY_FULL, part, ALARM))]
    });
}

fn draw<const N: usize>(
    frame: &mut Frame,
    area: Rect,
    app: &App,
    subject: Subject,
    legend: Line,
    strokes: impl Fn(Point) -> [Stroke; N],
) {
    let [heading, rest] = Layout::vertical([Length(1), Fill(1)]).areas(area);
    let [axis, plot] = Layout::horizontal([Length(5), Fill(1)]).areas(rest);
    // Braille has two dots across a cell.
    let samples = plot.width.saturating_mul(2);
    let span = format!("last {:.0} s", (app.interval * samples.into()).as_secs_f64());
    frame.render_widget(Line::from(span.dim()).right_aligned(), heading);
    frame.render_widget(legend, heading);
    for (label, line) in [("100%", axis.rows().next()), ("  0%", axis.rows().next_back())] {
        frame.render_widget(label.fg(FAINT), line.unwrap_or_default());
    }
    let canvas = (Canvas::default().marker(Marker::Braille))
        .x_bounds([1.0 - f64::from(samples), 0.0])
        .y_bounds([0.0, 1.0])
        .paint(|context| {
            for (point, age) in app.history.of(subject).zip(0..samples) {
                let x = -f64::from(age);
                for (low, high, colour) in strokes(point).into_iter().flatten() {
                    context.draw(&canvas::Line::new(x, low, x, high, colour));
                }
            }
        });
    frame.render_widget(canvas, plot);
}
