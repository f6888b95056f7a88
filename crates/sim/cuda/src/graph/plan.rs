//! Turns a graph into a sequence of stream work.
//!
//! Each run of plain kernels becomes one command as long as its critical path, since branches
//! overlap as streams do. So a graph of any size takes one place in the queue. Other nodes run one
//! after another, in an order that respects their dependencies.

use super::Graphs;
use crate::launch::Launch;
use crate::prelude::*;
use crate::work::Work;
use std::collections::BTreeSet;

/// A node, with its dependencies as earlier places in a sorted list.
#[derive(Clone)]
pub struct SortedNode {
    pub id: NodeId,
    pub after: Vec<usize>,
    pub work: Work,
}

pub struct Plan {
    /// What it was made from.
    pub nodes: Vec<SortedNode>,
    pub steps: Vec<Work>,
    /// Its allocations and frees, in order, with those of its children.
    pub memory_steps: Vec<Work>,
}

impl Graphs {
    /// A copy of a graph's nodes, each after its dependencies and otherwise oldest first.
    pub fn sorted(&self, graph: GraphId) -> Result<Vec<SortedNode>> {
        let ids = self.graphs.get(graph)?;
        let mut blockers = BTreeMap::new();
        let mut dependents: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        for id in ids {
            let dependencies = &self.nodes.get(*id)?.dependencies;
            blockers.insert(id.address(), dependencies.len());
            for dependency in dependencies {
                dependents.entry(dependency.address()).or_default().push(id.address());
            }
        }
        let mut ready: BTreeSet<u64> =
            blockers.keys().copied().filter(|id| blockers[id] == 0).collect();
        let (mut sorted, mut places) = (Vec::new(), BTreeMap::new());
        while let Some(id) = ready.pop_first() {
            let node = self.nodes.get(handle(id))?;
            let after =
                node.dependencies.iter().map(|earlier| places[&earlier.address()]).collect();
            places.insert(id, sorted.len());
            let work = match node.embedded {
                Some(child) => Work::Child(Plan::of(self.sorted(child)?)),
                None => node.work.clone(),
            };
            sorted.push(SortedNode { id: handle(id), after, work });
            for dependent in dependents.remove(&id).unwrap_or_default() {
                if *blockers.entry(dependent).and_modify(|count| *count -= 1).or_default() == 0 {
                    ready.insert(dependent);
                }
            }
        }
        require(sorted.len() == ids.len(), INVALID_VALUE)?;
        Ok(sorted)
    }
}

impl Plan {
    pub fn of(nodes: Vec<SortedNode>) -> Arc<Self> {
        Arc::new(Self::new(nodes, client().timing().kernel_overhead_ns))
    }

    fn new(nodes: Vec<SortedNode>, overhead_ns: u64) -> Self {
        let mut steps: Vec<Work> = Vec::new();
        let mut run: Option<Launch> = None;
        // When each node ends, counted from the start of the run, which earlier nodes precede.
        let (mut ends_ns, mut run_start) = (vec![0_u64; nodes.len()], 0);
        for (place, node) in nodes.iter().enumerate() {
            let within_run = node.after.iter().filter(|&&earlier| earlier >= run_start);
            let start_ns = within_run.map(|&earlier| ends_ns[earlier]).max().unwrap_or(0);
            match &node.work {
                Work::Kernel(launch @ Launch { command: Command::Kernel { ns, .. }, .. }) => {
                    // The engine adds the overhead of the last kernel itself.
                    let path_ns = start_ns.saturating_add(*ns);
                    ends_ns[place] = path_ns.saturating_add(overhead_ns);
                    run = Some(merge(run, launch, path_ns));
                }
                Work::Empty => ends_ns[place] = start_ns,
                other => {
                    steps.extend(run.take().map(Work::Kernel));
                    steps.push(other.clone());
                    run_start = place + 1;
                }
            }
        }
        steps.extend(run.map(Work::Kernel));
        let memory_steps = steps.iter().flat_map(|step| match step {
            Work::Allocate(_) | Work::Free(_) => std::slice::from_ref(step),
            Work::Child(child) => &child.memory_steps,
            _ => &[],
        });
        Self { nodes, memory_steps: memory_steps.cloned().collect(), steps }
    }
}

fn merge(run: Option<Launch>, next: &Launch, path_ns: u64) -> Launch {
    let Some(Launch { command: Command::Kernel { ns, count }, local_bytes, mut managed, origin }) =
        run
    else {
        return Launch { command: Command::Kernel { ns: path_ns, count: 1 }, ..next.clone() };
    };
    managed.extend(&next.managed);
    let command = Command::Kernel { ns: ns.max(path_ns), count: count + 1 };
    Launch { command, local_bytes: local_bytes.max(next.local_bytes), managed, origin }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(ns: u64, after: &[usize]) -> SortedNode {
        let launch = Launch {
            command: Command::Kernel { ns, count: 1 },
            local_bytes: 0,
            managed: vec![],
            origin: Default::default(),
        };
        SortedNode { id: Ptr::NULL, after: after.to_vec(), work: Work::Kernel(launch) }
    }

    fn commands(nodes: &[SortedNode]) -> Vec<Option<Command>> {
        let command =
            |step: &Work| if let Work::Kernel(launch) = step { Some(launch.command) } else { None };
        Plan::new(nodes.to_vec(), 2).steps.iter().map(command).collect()
    }

    #[test]
    fn branches_overlap() {
        let diamond = [kernel(10, &[]), kernel(100, &[0]), kernel(40, &[0]), kernel(1, &[1, 2])];
        assert_eq!(commands(&diamond), [Some(Command::Kernel { ns: 111 + 2 * 2, count: 4 })]);
    }

    #[test]
    fn other_work_splits_the_kernels_around_it() {
        let record = SortedNode { id: Ptr::NULL, after: vec![0], work: Work::Record(Ptr::NULL) };
        let one = |ns| Some(Command::Kernel { ns, count: 1 });
        assert_eq!(
            commands(&[kernel(10, &[]), record, kernel(20, &[0, 1])]),
            [one(10), None, one(20)]
        );
    }
}
