//! Joins each host call to the work that it caused on one GPU, and puts the calls in order.

use crate::event::{CallKind, Event, Kind, Span, Target};
use crate::parse::Ending;
use crate::selection::Selection;
use crate::{Error, Omissions, Work};
use std::collections::BTreeMap;
use std::ops::Range;

pub struct Timeline {
    /// By the time that they began.
    pub calls: Vec<Call>,
    activities: Vec<Activity>,
    pub profiler_steps: Option<Span>,
    pub omissions: Omissions,
}

pub struct Call {
    pub kind: CallKind,
    pub thread: u32,
    pub correlation: u64,
    pub span: Span,
    pub target: Target,
    activities: Range<usize>,
}

/// Work as it ran on the GPU.
#[derive(Clone, Copy)]
pub struct Activity {
    pub stream: u32,
    pub span: Span,
    /// Nothing for a collective, which is not replayed but still links the streams around it.
    pub work: Option<Work>,
    pub is_pageable: bool,
}

impl Timeline {
    pub fn new(selection: Selection, ending: Ending) -> Result<Self, Error> {
        let profiler_steps = selection.profiler_steps;
        let (mut events, is_cut) = selection.finish();
        let is_truncated = ending == Ending::Truncated;
        let no_events = if is_truncated { Error::Truncated } else { Error::NoGpuEvents };
        let (device, other_gpus) = busiest_device(&events).ok_or(no_events)?;
        let omissions = Omissions { is_cut, is_truncated, other_gpus, ..Omissions::default() };
        let mut timeline = Self { calls: vec![], activities: vec![], profiler_steps, omissions };
        if is_cut || is_truncated {
            // The calls whose work is missing would pass for a long pause.
            let last = events.iter().rfind(|event| matches!(event.kind, Kind::Gpu { .. }));
            let last = last.map_or(0, |event| event.correlation);
            events.retain(|event| event.correlation <= last);
            timeline.profiler_steps = None;
        }
        timeline.join(&events, device);
        timeline.calls.sort_by_key(|call| call.span.start_ns);
        let has_work = timeline.activities.iter().any(|activity| activity.work.is_some());
        has_work.then_some(timeline).ok_or(Error::NothingToReplay)
    }

    /// A call's work, by the time that it began.
    pub fn activities(&self, call: &Call) -> &[Activity] {
        &self.activities[call.activities.clone()]
    }

    /// The time during which any kernel but a collective was running.
    pub fn busy_ns(&self) -> u64 {
        let kernels =
            self.activities.iter().filter(|it| matches!(it.work, Some(Work::Kernel { .. })));
        let mut spans: Vec<_> = kernels.map(|kernel| kernel.span).collect();
        spans.sort_unstable_by_key(|span| span.start_ns);
        let (mut busy_ns, mut until_ns) = (0, 0);
        for span in spans {
            busy_ns += span.end_ns.saturating_sub(span.start_ns.max(until_ns));
            until_ns = until_ns.max(span.end_ns);
        }
        busy_ns
    }

    fn join(&mut self, events: &[Event], device: u32) {
        let as_call = |event: &Event| match event.kind {
            Kind::Call { thread, call } => Some((thread, call, event.span)),
            _ => None,
        };
        let calls: Vec<_> = events.iter().filter(|event| as_call(event).is_some()).collect();
        for group in events.chunk_by(|a, b| a.correlation == b.correlation && a.correlation != 0) {
            let correlation = group[0].correlation;
            let (thread, kind, span) = if let Some(call) = group.iter().find_map(as_call) {
                call
            } else if !group.iter().any(|event| matches!(event.kind, Kind::Gpu { .. })) {
                continue;
            } else {
                // Some launches go unrecorded, such as Triton's in older versions. Such a launch
                // came between its neighbours by correlation, and before its work.
                let next = calls.partition_point(|call| call.correlation < correlation);
                let next_call = calls.get(next).filter(|_| correlation != 0);
                let next_ns = next_call.map_or(u64::MAX, |call| call.span.start_ns);
                if next == 0 && next_call.is_some() {
                    self.omissions.launched_earlier += group.len() as u64;
                    continue;
                }
                let at_ns = group[0].span.start_ns.min(next_ns.saturating_sub(1));
                let neighbour = calls.get(next.saturating_sub(1)).and_then(|call| as_call(call));
                let thread = neighbour.map_or(0, |(thread, ..)| thread);
                (thread, CallKind::Submit, Span { start_ns: at_ns, end_ns: at_ns })
            };
            let (first, mut target) = (self.activities.len(), Target::default());
            for &Event { span, kind, .. } in group {
                match kind {
                    Kind::Gpu { device: on, stream, work, is_pageable } if on == device => {
                        self.omissions.collectives += u64::from(work.is_none());
                        self.activities.push(Activity { stream, span, work, is_pageable });
                    }
                    Kind::Target(named) => target = named,
                    _ => {}
                }
            }
            let activities = first..self.activities.len();
            self.calls.push(Call { kind, thread, correlation, span, target, activities });
        }
    }
}

/// The GPU with the most work, and how many others there are.
fn busiest_device(events: &[Event]) -> Option<(u32, u64)> {
    let mut busy_ns = BTreeMap::<u32, u64>::new();
    for event in events {
        if let Kind::Gpu { device, work, .. } = event.kind {
            *busy_ns.entry(device).or_default() += work.map_or(0, Work::ns);
        }
    }
    let (&device, _) = busy_ns.iter().max_by_key(|&(_, ns)| ns)?;
    Some((device, busy_ns.len() as u64 - 1))
}
