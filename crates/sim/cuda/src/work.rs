//! What a stream can be asked to do, which is also what a graph's node can be.

use crate::graph::memory::GraphBlock;
use crate::graph::plan::Plan;
use crate::host::HostStep;
use crate::launch::Launch;
use crate::memory::transfer::Transfer;
use crate::prelude::*;

#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Transfer(Transfer),
    Host(HostStep),
    Record(EventId),
    Wait(EventId),
    Allocate(Arc<GraphBlock>),
    Free(CUdeviceptr),
    Child(Arc<Plan>),
    Empty,
}

impl Work {
    /// Gives a node new parameters of its own type. What it allocates or frees can't change.
    pub fn replace(&mut self, work: Self) -> Result {
        require(self.node_type() == work.node_type(), INVALID_VALUE)?;
        require(!matches!(self, Self::Allocate(_) | Self::Free(_)), NOT_SUPPORTED)?;
        *self = work;
        Ok(())
    }

    pub fn node_type(&self) -> CUgraphNodeType {
        match self {
            Self::Kernel(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Self::Transfer(transfer) if transfer.is_fill() => CU_GRAPH_NODE_TYPE_MEMSET,
            Self::Transfer(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Self::Host(HostStep::Function { .. }) => CU_GRAPH_NODE_TYPE_HOST,
            Self::Host(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Self::Record(_) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Self::Wait(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Self::Allocate(_) => CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Self::Free(_) => CU_GRAPH_NODE_TYPE_MEM_FREE,
            Self::Child(_) => CU_GRAPH_NODE_TYPE_GRAPH,
            Self::Empty => CU_GRAPH_NODE_TYPE_EMPTY,
        }
    }
}

impl Locked {
    /// Gives a stream work, or adds it to the graph that the stream is capturing.
    pub fn enqueue(&mut self, stream: StreamId, work: Work) -> Result {
        if self.is_capturing(stream)? {
            self.capture_work(stream, work)
        } else {
            self.run(stream, &work)
        }
    }

    pub fn run(&mut self, stream: StreamId, work: &Work) -> Result {
        match work {
            Work::Kernel(launch) => self.submit_kernel(stream, launch),
            Work::Transfer(transfer) => self.submit_transfer(stream, transfer),
            Work::Host(step) => self.submit_host_step(stream, step.clone()),
            Work::Record(event) => self.submit_record(stream, *event),
            Work::Wait(event) => self.submit_wait(stream, *event),
            Work::Allocate(block) => self.place_graph_block(block),
            Work::Free(address) => self.free_graph_block(*address),
            Work::Child(plan) => plan.steps.iter().try_for_each(|step| self.run(stream, step)),
            Work::Empty => Ok(()),
        }
    }
}
