//! Graphs: nodes of [`Work`] with dependencies between them.

pub mod build;
pub mod exec;
pub mod memory;
pub mod plan;

use crate::prelude::*;
use crate::work::Work;
use exec::Exec;
use std::collections::BTreeSet;

struct Node {
    graph: GraphId,
    dependencies: Vec<NodeId>,
    work: Work,
}

pub struct Graphs {
    /// Each graph's nodes, oldest first.
    graphs: Table<CUgraph_st, Vec<NodeId>>,
    nodes: Table<CUgraphNode_st, Node>,
    execs: Table<CUgraphExec_st, Exec>,
}

impl Graphs {
    pub fn new() -> Self {
        Self {
            graphs: Table::new(INVALID_VALUE),
            nodes: Table::new(INVALID_VALUE),
            execs: Table::new(INVALID_VALUE),
        }
    }

    pub fn create(&mut self) -> GraphId {
        self.graphs.insert(Vec::new())
    }

    pub fn destroy(&mut self, graph: GraphId) -> Result {
        self.graphs
            .remove(graph)?
            .into_iter()
            .try_for_each(|node| self.nodes.remove(node).map(drop))
    }

    pub fn check_nodes(&self, graph: GraphId, nodes: &[NodeId]) -> Result {
        self.graphs.get(graph)?;
        nodes
            .iter()
            .try_for_each(|&node| require(self.nodes.get(node)?.graph == graph, INVALID_VALUE))
    }

    pub fn add_node(
        &mut self,
        graph: GraphId,
        dependencies: Vec<NodeId>,
        work: Work,
    ) -> Result<NodeId> {
        self.check_nodes(graph, &dependencies)?;
        let node = self.nodes.insert(Node { graph, dependencies, work });
        self.graphs.get_mut(graph)?.push(node);
        Ok(node)
    }

    /// The addresses of these nodes and of all that they depend on.
    pub fn ancestry(&self, nodes: &[NodeId]) -> BTreeSet<u64> {
        let (mut found, mut unvisited) = (BTreeSet::new(), nodes.to_vec());
        while let Some(id) = unvisited.pop() {
            if found.insert(id.address()) {
                unvisited.extend(self.nodes.find(id).iter().flat_map(|node| &node.dependencies));
            }
        }
        found
    }
}
