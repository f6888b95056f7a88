//! Graphs: nodes of [`Work`] with dependencies between them.

pub mod build;
pub mod exec;
pub mod memory;
pub mod plan;
pub mod query;

use crate::prelude::*;
use crate::work::Work;
use exec::Exec;
use plan::SortedNode;
use std::collections::BTreeSet;

struct Node {
    graph: GraphId,
    dependencies: Vec<NodeId>,
    work: Work,
    /// The graph of a child node, once the program has asked for it. It then replaces `work`.
    embedded: Option<GraphId>,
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
        for node in self.graphs.remove(graph)? {
            self.nodes.remove(node)?.embedded.map_or(Ok(()), |child| self.destroy(child))?;
        }
        Ok(())
    }

    /// A new graph with copies of `nodes`.
    fn copy_of(&mut self, nodes: &[SortedNode]) -> Result<GraphId> {
        let (graph, mut copies) = (self.create(), Vec::new());
        for node in nodes {
            let after = node.after.iter().map(|&place| copies[place]).collect();
            copies.push(self.insert(graph, after, node.work.clone())?);
        }
        Ok(graph)
    }

    pub fn check_nodes(&self, graph: GraphId, nodes: &[NodeId]) -> Result {
        self.graphs.get(graph)?;
        nodes
            .iter()
            .try_for_each(|&node| require(self.nodes.get(node)?.graph == graph, INVALID_VALUE))
    }

    fn insert(&mut self, graph: GraphId, dependencies: Vec<NodeId>, work: Work) -> Result<NodeId> {
        self.check_nodes(graph, &dependencies)?;
        let distinct: BTreeSet<_> = dependencies.iter().map(|node| node.address()).collect();
        require(distinct.len() == dependencies.len(), INVALID_VALUE)?;
        let node = self.nodes.insert(Node { graph, dependencies, work, embedded: None });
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

impl Driver {
    pub fn add_node(&mut self, graph: GraphId, after: Vec<NodeId>, work: Work) -> Result<NodeId> {
        if let Work::Free(address) = work {
            self.check_free_node(graph, address)?;
        }
        self.graphs.insert(graph, after, work)
    }
}
