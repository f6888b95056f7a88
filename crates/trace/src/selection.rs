//! Keeps the earliest events of a trace, in bounded memory, whatever their order in the file.

use crate::event::{Event, Kind, RawEvent, Span};

/// How many launches, waits and pieces of GPU work are kept. A launched kernel counts as two.
pub const MAX_EVENTS: usize = 400_000;

pub struct Selection {
    events: Vec<Event>,
    max_events: usize,
    /// Events from here on have been dropped.
    cut_at: Option<(u64, u64)>,
    /// From the first step that the profiler marked to the last.
    pub profiler_steps: Option<Span>,
}

/// By correlation first, so that a call and its work are kept or dropped together.
fn order(event: &Event) -> (u64, u64) {
    (event.correlation, event.span.start_ns)
}

impl Selection {
    pub fn new(max_events: usize) -> Self {
        Self { events: Vec::new(), max_events, cut_at: None, profiler_steps: None }
    }

    pub fn add(&mut self, event: RawEvent) {
        let Some(event) = event.digest() else { return };
        if matches!(event.kind, Kind::ProfilerStep) {
            let all = self.profiler_steps.get_or_insert(event.span);
            all.start_ns = all.start_ns.min(event.span.start_ns);
            all.end_ns = all.end_ns.max(event.span.end_ns);
        } else if self.cut_at.is_none_or(|cut_at| order(&event) < cut_at) {
            self.events.push(event);
            if self.events.len() > self.max_events + self.max_events / 4 {
                self.cut();
            }
        }
    }

    fn cut(&mut self) {
        let (_, first_dropped, _) = self.events.select_nth_unstable_by_key(self.max_events, order);
        self.cut_at = Some(order(first_dropped));
        self.events.truncate(self.max_events);
    }

    /// The events by correlation and then time, and whether any were dropped.
    pub fn finish(mut self) -> (Vec<Event>, bool) {
        if self.events.len() > self.max_events {
            self.cut();
        }
        self.events.sort_unstable_by_key(order);
        (self.events, self.cut_at.is_some())
    }
}
