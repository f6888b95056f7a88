//! Gives small ids to a trace's threads, streams, kernels and graphs.

use crate::timeline::Activity;
use crate::{Graph, Work};
use std::collections::HashMap;

const MAX_THREADS: u32 = 16;
const MAX_STREAMS: u32 = 128;
const MAX_KERNELS: u32 = 4096;
/// Launches of the same nodes are one graph while their lengths are within this many percent.
const GRAPH_TOLERANCE_PERCENT: u64 = 2;

#[derive(Default)]
pub struct Catalogue {
    pub threads: Ids<MAX_THREADS>,
    pub streams: Ids<MAX_STREAMS>,
    pub kernels: Ids<MAX_KERNELS>,
    pub graphs: Vec<Graph>,
    /// For each chain of nodes, lengths aside, the total length and id of each graph made of it.
    graphs_by_nodes: HashMap<Vec<Work>, Vec<(u64, u32)>>,
}

/// Ids in order of first sight. Beyond `MAX`, they are shared.
#[derive(Default)]
pub struct Ids<const MAX: u32>(HashMap<u32, u32>);

impl<const MAX: u32> Ids<MAX> {
    pub fn id(&mut self, name: u32) -> u32 {
        let next = u32::try_from(self.0.len()).unwrap_or(0) % MAX;
        *self.0.entry(name).or_insert(next)
    }

    pub fn count(&self) -> u32 {
        u32::try_from(self.0.len()).map_or(MAX, |count| count.min(MAX))
    }
}

impl Catalogue {
    pub fn work(&mut self, mut work: Work) -> Work {
        if let Work::Kernel { kernel, .. } = &mut work {
            *kernel = self.kernels.id(*kernel);
        }
        work
    }

    /// The graph for one launch's work, or nothing if that is all collectives.
    pub fn graph(&mut self, activities: &[Activity]) -> Option<u32> {
        let (mut nodes, mut busy_until_ns) = (Vec::new(), 0);
        for &Activity { span, work, .. } in activities {
            let Some(work) = work else { continue };
            let ns = span.end_ns.saturating_sub(span.start_ns.max(busy_until_ns));
            busy_until_ns = busy_until_ns.max(span.end_ns);
            nodes.push(self.work(work).with_ns(ns));
        }
        let total_ns = nodes.iter().map(|node| node.ns()).reduce(u64::saturating_add)?;
        let shape = nodes.iter().map(|node| node.with_ns(0)).collect();
        let alike = self.graphs_by_nodes.entry(shape).or_default();
        let tolerance_ns = total_ns / 100 * GRAPH_TOLERANCE_PERCENT;
        if let Some(&(_, id)) = alike.iter().find(|(ns, _)| ns.abs_diff(total_ns) <= tolerance_ns) {
            return Some(id);
        }
        let id = self.graphs.len().try_into().expect("the number of events is bounded");
        alike.push((total_ns, id));
        self.graphs.push(Graph { nodes });
        Some(id)
    }
}
