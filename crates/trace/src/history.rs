//! The work queued so far on each stream, and when it finished. It tells what a wait was for.

/// A place in a stream: just after some work.
#[derive(Clone, Copy)]
pub struct Queued {
    pub stream: u32,
    /// How many steps there were once it had been queued.
    pub position: usize,
    pub correlation: u64,
    pub end_ns: u64,
}

#[derive(Default)]
pub struct History {
    streams: Vec<Vec<Queued>>,
    pub first: Option<Queued>,
}

impl History {
    pub fn push(&mut self, mut queued: Queued) {
        let stream = queued.stream as usize;
        self.streams.resize_with(self.streams.len().max(stream + 1), Vec::new);
        // The searches need each stream's ends in order, whatever the trace says.
        queued.end_ns = queued.end_ns.max(self.last(queued.stream).map_or(0, |last| last.end_ns));
        self.streams[stream].push(queued);
        self.first.get_or_insert(queued);
    }

    fn on(&self, stream: u32) -> &[Queued] {
        self.streams.get(stream as usize).map_or(&[], Vec::as_slice)
    }

    pub fn last(&self, stream: u32) -> Option<Queued> {
        self.on(stream).last().copied()
    }

    /// The last work of each stream.
    pub fn tails(&self) -> impl Iterator<Item = Queued> {
        self.streams.iter().filter_map(|stream| stream.last().copied())
    }

    /// How many pieces of a stream's work were unfinished at a time.
    pub fn backlog(&self, stream: u32, at_ns: u64) -> usize {
        self.on(stream).len() - self.on(stream).partition_point(|queued| queued.end_ns <= at_ns)
    }

    /// Of the work that had finished by a time, the last to do so.
    pub fn last_finished(&self, by_ns: u64, except_on: Option<u32>) -> Option<Queued> {
        let each = self.streams.iter().filter_map(|stream| {
            stream[..stream.partition_point(|queued| queued.end_ns <= by_ns)].last()
        });
        let eligible = each.filter(|queued| Some(queued.stream) != except_on);
        eligible.max_by_key(|queued| queued.end_ns).copied()
    }

    /// What an event stands for, given its stream and the correlation of the call that recorded it.
    pub fn recorded(&self, stream: u32, correlation: u64) -> Option<Queued> {
        let stream = self.on(stream);
        stream[..stream.partition_point(|queued| queued.correlation < correlation)].last().copied()
    }
}
