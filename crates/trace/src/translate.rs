//! Turns a timeline's calls into steps.
//!
//! Most traces say that the host or a stream waited, but not for what. So a wait is taken to be for
//! the latest work that it can have been for: of what had been queued by then, the last to finish
//! before the waiter went on. That never orders two things that the trace shows the other way
//! round, and it finds the dependency that held the waiter up. A trace that names the stream and
//! the event is believed instead.

use crate::catalogue::Catalogue;
use crate::event::{CallKind, Span};
use crate::history::{History, Queued};
use crate::steps::Steps;
use crate::timeline::{Activity, Call, Timeline};
use crate::{Direction, Op, Program, Step, Work};
use std::collections::BTreeMap;

/// What a launch or a wait costs the host when nothing blocks it.
const USUAL_CALL_NS: u64 = 5_000;
/// What each further node adds to a graph's launch.
const GRAPH_NODE_NS: u64 = 3_000;
/// A longer call, made while its stream is busy, was blocked.
const MAX_UNBLOCKED_CALL_NS: u64 = 50_000;
/// Any call behind this much work may have been blocked. The driver's queue holds about 1,000.
const DEEP_QUEUE: usize = 500;
/// Work starts within this long of the last thing that it needed.
const START_LATENCY_NS: u64 = 20_000;
/// How far the host's and the GPU's timestamps may disagree.
const CLOCK_ERROR_NS: u64 = 2_000;

pub fn program(timeline: &Timeline) -> Program {
    let mut translator = Translator::default();
    let launches = timeline.calls.iter().filter_map(|call| {
        let activities = timeline.activities(call);
        Some((call, activities.first()?, activities.last()?))
    });
    let mut upcoming = launches.clone().peekable();
    for call in &timeline.calls {
        translator.end_background_waits(call.span.start_ns);
        if upcoming.next_if(|(launch, ..)| std::ptr::eq(*launch, call)).is_some() {
            translator.launch(call, timeline.activities(call));
        } else {
            translator.wait(call, upcoming.peek().map(|&(call, first, _)| (call, first)));
        }
    }
    translator.end_background_waits(u64::MAX);

    let first_ns = timeline.calls[0].span.start_ns;
    let margins_ns = timeline.profiler_steps.map_or(0, |steps| {
        first_ns.saturating_sub(steps.start_ns) + steps.end_ns.saturating_sub(translator.host_ns())
    });
    let host_ns = translator.host_ns() - launches.clone().next().map_or(0, |it| it.0.span.start_ns);
    let gpu_start_ns = launches.clone().map(|(_, first, _)| first.span.start_ns).min();
    let gpu_end_ns = launches.map(|(.., last)| last.span.end_ns).max();
    let gpu_ns = gpu_end_ns.zip(gpu_start_ns).map_or(0, |(end_ns, start_ns)| end_ns - start_ns);

    let Translator { steps, catalogue, lead_in_ns, .. } = translator;
    let (mut steps, events) = steps.finish();
    steps[0].gap_ns += margins_ns;
    Program {
        steps,
        kernels: catalogue.kernels.count(),
        streams: catalogue.streams.count(),
        threads: catalogue.threads.count(),
        graphs: catalogue.graphs,
        events,
        recorded_ns: gpu_ns.max(margins_ns + lead_in_ns + host_ns),
        busy_ns: timeline.busy_ns(),
        omissions: timeline.omissions,
    }
}

#[derive(Default)]
struct Translator {
    steps: Steps,
    catalogue: Catalogue,
    history: History,
    /// The host's time up to here is in the steps.
    accounted_ns: Option<u64>,
    /// The host's own time before its first launch.
    lead_in_ns: u64,
    /// For each stream, the latest end of any work that it has been made to wait for.
    awaited_ns: BTreeMap<u32, u64>,
    /// Waits that other threads work through, by when they end and their thread.
    background_waits: BTreeMap<(u64, u32), Queued>,
}

impl Translator {
    fn host_ns(&self) -> u64 {
        self.accounted_ns.unwrap_or(0)
    }

    /// Adds a step for a call, of whose time at most `max_call_ns` is the host's own.
    fn push(&mut self, thread: u32, span: Span, max_call_ns: u64, op: Op) {
        let accounted_ns = self.accounted_ns.unwrap_or(span.start_ns);
        let gap_ns = span.start_ns.saturating_sub(accounted_ns);
        let call_ns = span.end_ns.saturating_sub(span.start_ns.max(accounted_ns)).min(max_call_ns);
        self.accounted_ns = Some(accounted_ns.max(span.end_ns));
        if self.history.first.is_none() {
            self.lead_in_ns += gap_ns;
        }
        self.steps.push(Step { thread: self.catalogue.threads.id(thread), gap_ns, call_ns, op });
    }

    fn launch(&mut self, call: &Call, activities: &[Activity]) {
        let is_graph = call.kind == CallKind::LaunchGraph;
        for piece in activities.chunks(if is_graph { activities.len() } else { 1 }) {
            let stream = self.catalogue.streams.id(piece[0].stream);
            self.explain_delay(call, stream, piece[0].span.start_ns);
            let op = if is_graph {
                self.catalogue.graph(piece).map(|graph| Op::LaunchGraph { stream, graph })
            } else {
                piece[0].work.map(|work| match self.catalogue.work(work) {
                    Work::Copy { direction, bytes, ns } if blocks(call, &piece[0], direction) => {
                        Op::BlockingCopy { stream, direction, bytes, ns }
                    }
                    work => Op::Submit { stream, work },
                })
            };
            let nodes_ns = GRAPH_NODE_NS * (piece.len() as u64 - 1);
            let max_call_ns = match self.history.backlog(stream, call.span.start_ns) {
                _ if matches!(op, Some(Op::BlockingCopy { .. })) => USUAL_CALL_NS,
                0 => u64::MAX,
                1..DEEP_QUEUE if call.span.ns() <= MAX_UNBLOCKED_CALL_NS + nodes_ns => u64::MAX,
                _ => USUAL_CALL_NS + nodes_ns,
            };
            match op {
                Some(op) => self.push(call.thread, call.span, max_call_ns, op),
                None => self.skip(call.span, max_call_ns),
            }
            let end_ns = piece.iter().map(|activity| activity.span.end_ns).max().unwrap_or(0);
            let (position, correlation) = (self.steps.position(), call.correlation);
            self.history.push(Queued { stream, position, correlation, end_ns });
        }
    }

    /// Leaves a call out. At most `max_call_ns` of it goes into the next gap.
    fn skip(&mut self, span: Span, max_call_ns: u64) {
        let accounted_ns = self.accounted_ns.unwrap_or(span.start_ns);
        let unaccounted_ns = span.end_ns.saturating_sub(span.start_ns.max(accounted_ns));
        self.accounted_ns = Some(accounted_ns + unaccounted_ns.saturating_sub(max_call_ns));
    }

    /// Work that started late, just as another stream's ended, was waiting for that.
    fn explain_delay(&mut self, call: &Call, stream: u32, start_ns: u64) {
        let ready_ns = self.history.last(stream).map_or(0, |last| last.end_ns);
        let ready_ns = ready_ns.max(self.awaited_ns.get(&stream).copied().unwrap_or(0));
        if start_ns <= ready_ns.max(call.span.start_ns) + START_LATENCY_NS {
            return;
        }
        let cause = self.history.last_finished(start_ns, Some(stream));
        if let Some(cause) = cause.filter(|cause| cause.end_ns + START_LATENCY_NS >= start_ns) {
            let at_ns = call.span.start_ns;
            self.stream_wait(call.thread, Span { start_ns: at_ns, end_ns: at_ns }, stream, cause);
        }
    }

    fn stream_wait(&mut self, thread: u32, span: Span, stream: u32, cause: Queued) {
        let awaited_ns = self.awaited_ns.entry(stream).or_default();
        *awaited_ns = cause.end_ns.max(*awaited_ns);
        let event = self.steps.event_after(cause, self.steps.position());
        self.push(thread, span, MAX_UNBLOCKED_CALL_NS, Op::StreamWait { stream, event });
    }

    /// A call that queued no work. `next` is the next that did, with the first of its work.
    fn wait(&mut self, call: &Call, next: Option<(&Call, &Activity)>) {
        let streams = &mut self.catalogue.streams;
        let named_stream = call.target.stream.map(|stream| streams.id(stream));
        let named_record = call.target.record.map(|(stream, record)| (streams.id(stream), record));
        let named_cause = named_record.map(|(stream, at)| self.history.recorded(stream, at));
        let returned_ns = call.span.end_ns + CLOCK_ERROR_NS;
        let by_end = |queued: &Queued| queued.end_ns;
        let cause = match call.kind {
            CallKind::StreamWait => {
                let Some((_, next)) = next else { return };
                let stream = named_stream.unwrap_or_else(|| streams.id(next.stream));
                let guess = || self.history.last_finished(next.span.start_ns, Some(stream));
                // A wait for the stream's own work changes nothing, but it is still a call.
                if let Some(cause) = named_cause.unwrap_or_else(guess).or(self.history.last(stream))
                {
                    self.stream_wait(call.thread, call.span, stream, cause);
                }
                return;
            }
            CallKind::SynchroniseStream => match named_stream {
                Some(stream) => self.history.last(stream),
                None => {
                    self.history.tails().filter(|it| it.end_ns <= returned_ns).max_by_key(by_end)
                }
            },
            CallKind::SynchroniseEvent => {
                named_cause.unwrap_or_else(|| self.history.last_finished(returned_ns, None))
            }
            CallKind::SynchroniseDevice => self.history.tails().max_by_key(by_end),
            // A free waits for the GPU. It is replayed as that wait if there was one.
            CallKind::Free => {
                let last = self.history.tails().max_by_key(by_end);
                let during_call = call.span.start_ns..returned_ns;
                if let Some(last) = last.filter(|last| during_call.contains(&last.end_ns)) {
                    let blocked = Span { end_ns: last.end_ns, ..call.span };
                    self.push(call.thread, blocked, 0, Op::SynchroniseDevice);
                }
                return;
            }
            // Its work was captured, or went to another GPU.
            CallKind::Submit | CallKind::BlockingCopy | CallKind::LaunchGraph => return,
        };
        if next.is_some_and(|(next, _)| next.span.start_ns < call.span.end_ns) {
            self.background_waits.extend(cause.map(|it| ((call.span.end_ns, call.thread), it)));
            return;
        }
        let op = match (call.kind, cause) {
            (CallKind::SynchroniseDevice, _) => Op::SynchroniseDevice,
            (CallKind::SynchroniseStream, Some(Queued { stream, .. })) => {
                Op::SynchroniseStream { stream }
            }
            (_, Some(cause)) => {
                Op::SynchroniseEvent { event: self.steps.event_after(cause, self.steps.position()) }
            }
            // It was for work from before the trace, which the pass before stands in for.
            (_, None) => match (call.kind, self.history.first, next) {
                (CallKind::SynchroniseStream, None, Some((_, next))) => {
                    Op::SynchroniseStream { stream: streams.id(next.stream) }
                }
                (CallKind::SynchroniseEvent, None, Some((_, next))) => {
                    // Just after this wait and the next launch.
                    let (stream, position) = (streams.id(next.stream), self.steps.position() + 2);
                    let start = Queued { stream, position, correlation: 0, end_ns: 0 };
                    Op::SynchroniseEvent { event: self.steps.event_of_last_pass(start) }
                }
                _ => return self.skip(call.span, USUAL_CALL_NS),
            },
        };
        self.push(call.thread, call.span, USUAL_CALL_NS, op);
    }

    /// A wait during which another thread went on launching takes its place where it ended.
    fn end_background_waits(&mut self, by_ns: u64) {
        while let Some(wait) = self.background_waits.first_entry().filter(|it| it.key().0 <= by_ns)
        {
            let ((end_ns, thread), cause) = wait.remove_entry();
            let event = self.steps.event_after(cause, self.steps.position());
            self.push(thread, Span { start_ns: 0, end_ns }, 0, Op::SynchroniseEvent { event });
        }
    }
}

/// Whether the host waited for a copy. It does so for pageable memory, even in an `Async` call.
fn blocks(call: &Call, copy: &Activity, direction: Direction) -> bool {
    let was_held = call.span.ns() > MAX_UNBLOCKED_CALL_NS && call.span.end_ns >= copy.span.end_ns;
    match direction {
        Direction::OnDevice => false,
        Direction::ToHost if copy.is_pageable => true,
        _ => call.kind == CallKind::BlockingCopy || was_held,
    }
}
