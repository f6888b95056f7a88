//! The steps of a program as they are built. A wait names a place in a stream, and the event that
//! marks the place is put in afterwards.

use crate::history::Queued;
use crate::{Op, Step};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Steps {
    steps: Vec<Step>,
    /// The places that are waited for, by position and stream.
    anchors: BTreeMap<(usize, u32), Anchor>,
}

struct Anchor {
    /// What its waits call it until events are handed out.
    id: u32,
    /// The position of its last wait.
    needed_until: usize,
}

impl Steps {
    pub fn position(&self) -> usize {
        self.steps.len()
    }

    pub fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// The event to name in a wait for `queued`. The wait may be at any position up to `until`.
    pub fn event_after(&mut self, queued: Queued, until: usize) -> u32 {
        let id = self.anchors.len().try_into().expect("the number of events is bounded");
        let place = (queued.position, queued.stream);
        let anchor = self.anchors.entry(place).or_insert(Anchor { id, needed_until: 0 });
        anchor.needed_until = anchor.needed_until.max(until);
        anchor.id
    }

    /// Makes an id stand for `queued` in every pass, so that a wait can come before the record.
    pub fn event_of_last_pass(&mut self, queued: Queued) -> u32 {
        self.event_after(queued, usize::MAX)
    }

    /// The steps with their records, and how many events they use. Events are reused.
    pub fn finish(self) -> (Vec<Step>, u32) {
        let mut event_of = vec![0; self.anchors.len()];
        let (mut events, mut free, mut in_use) = (0, Vec::new(), BTreeMap::new());
        for (&(position, _), anchor) in &self.anchors {
            while let Some(done) = in_use.first_entry().filter(|it| it.key() < &(position, 0)) {
                free.push(done.remove());
            }
            let reused = if anchor.needed_until == usize::MAX { None } else { free.pop() };
            let event = reused.unwrap_or(events);
            events = events.max(event + 1);
            in_use.insert((anchor.needed_until, event), event);
            event_of[anchor.id as usize] = event;
        }
        let mut steps = Vec::with_capacity(self.steps.len() + self.anchors.len());
        let mut anchors = self.anchors.iter().peekable();
        for position in 0..=self.steps.len() {
            while let Some((&(_, stream), anchor)) = anchors.next_if(|(at, _)| at.0 == position) {
                let thread = self.steps.get(position.saturating_sub(1)).map_or(0, |it| it.thread);
                let op = Op::RecordEvent { stream, event: event_of[anchor.id as usize] };
                steps.push(Step { thread, gap_ns: 0, call_ns: 0, op });
            }
            let Some(mut step) = self.steps.get(position).copied() else { break };
            if let Op::StreamWait { event, .. } | Op::SynchroniseEvent { event } = &mut step.op {
                *event = event_of[*event as usize];
            }
            steps.push(step);
        }
        (steps, events)
    }
}
