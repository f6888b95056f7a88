//! Share over time, as an SVG with a panel for each contender.

use super::outcome::{Outcome, share_between};
use std::fmt::{self, Write};
use std::rc::Rc;

/// Each point is the mean over this many samples: a second, or a third of a short run.
const SMOOTHING: usize = 77;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#009e73"];
const PLOT_WIDTH: f64 = 340.0;
const PLOT_HEIGHT: f64 = 200.0;
const PANEL_WIDTH: f64 = 410.0;
const HEIGHT: f64 = 346.0;

pub struct Chart<'a> {
    /// Which GPU it ran on.
    pub place: String,
    /// Each tenant's promised share, and what it runs.
    pub tenants: &'a [(f64, &'a str)],
    pub panels: Vec<(String, Rc<Outcome>)>,
}

impl Chart<'_> {
    fn panel(
        &self,
        svg: &mut impl Write,
        title: &str,
        outcome: &Outcome,
        top_share: f64,
    ) -> fmt::Result {
        let y = |share: f64| PLOT_HEIGHT * (1.0 - share / top_share);
        writeln!(
            svg,
            r#"<text y="-12" font-weight="bold" font-size="14">{}</text>"#,
            escape(title)
        )?;
        let tenths = (0..=10).map(|tenth| f64::from(tenth) / 10.0);
        for share in tenths.filter(|&share| share <= top_share) {
            let (line_y, label_y) = (y(share), y(share) + 4.0);
            writeln!(svg, r##"<path d="M0 {line_y:.1}h{PLOT_WIDTH}" stroke="#e4e4e4"/>"##)?;
            writeln!(svg, r#"<text x="-6" y="{label_y:.1}" text-anchor="end">{share:.1}</text>"#)?;
        }
        let spans = spans(outcome);
        let length_s = spans.last().map_or(0.0, |(at_s, _)| *at_s);
        let below = PLOT_HEIGHT + 16.0;
        writeln!(svg, r#"<text y="{below}">0 s</text>"#)?;
        writeln!(
            svg,
            r#"<text x="{PLOT_WIDTH}" y="{below}" text-anchor="end">{length_s:.1} s</text>"#
        )?;
        for (tenant, ((promised, _), colour)) in self.tenants.iter().zip(COLOURS).enumerate() {
            let dashes = format!(r#"stroke="{colour}" stroke-dasharray="4 4""#);
            writeln!(svg, r#"<path d="M0 {:.1}h{PLOT_WIDTH}" {dashes}/>"#, y(*promised))?;
            write!(svg, r#"<polyline fill="none" stroke="{colour}" stroke-width="2" points=""#)?;
            for (at_s, shares) in &spans {
                let x = PLOT_WIDTH * at_s / length_s.max(f64::EPSILON);
                write!(svg, "{x:.1},{:.1} ", y(shares[tenant]))?;
            }
            writeln!(svg, r#""/>"#)?;
        }
        let means: Vec<_> = outcome.shares().iter().map(|share| format!("{share:.3}")).collect();
        let (middle, means) = (PLOT_WIDTH / 2.0, means.join(" / "));
        writeln!(
            svg,
            r#"<text x="{middle}" y="{below}" text-anchor="middle">received {means}</text>"#
        )
    }
}

impl fmt::Display for Chart<'_> {
    fn fmt(&self, svg: &mut fmt::Formatter) -> fmt::Result {
        let width = PANEL_WIDTH * self.panels.len() as f64;
        let shares =
            self.panels.iter().flat_map(|(_, outcome)| spans(outcome)).flat_map(|span| span.1);
        let top_share = (shares.fold(0.6, f64::max) * 10.0).ceil() / 10.0;
        writeln!(
            svg,
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {HEIGHT}" width="{width}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="22" font-size="14">Share of GPU time on {}</text>"##,
            escape(&self.place)
        )?;
        for (index, (title, outcome)) in self.panels.iter().enumerate() {
            let x = 46.0 + PANEL_WIDTH * index as f64;
            writeln!(svg, r#"<g transform="translate({x} 62)">"#)?;
            self.panel(svg, title, outcome, top_share)?;
            writeln!(svg, "</g>")?;
        }
        for (line, ((promised, about), colour)) in self.tenants.iter().zip(COLOURS).enumerate() {
            let y = 302 + 16 * line;
            writeln!(
                svg,
                r#"<text x="46" y="{y}" fill="{colour}">{about}: promised {promised} (dashed)</text>"#
            )?;
        }
        writeln!(svg, "</svg>")
    }
}

/// When each smoothing window starts, and every tenant's share in it.
fn spans(outcome: &Outcome) -> Vec<(f64, Vec<f64>)> {
    let trace = &outcome.trace;
    let windows = trace.windows((trace.len() / 3).clamp(2, SMOOTHING)).map(|window| {
        let (first, last) = (&window[0], &window[window.len() - 1]);
        let shares = (0..first.gpu_s.len()).map(|tenant| share_between(first, last, tenant));
        (first.at_s - trace[0].at_s, shares.collect())
    });
    windows.collect()
}

fn escape(text: &str) -> String {
    html_escape::encode_text(&text.replace(char::is_control, " ")).into()
}
