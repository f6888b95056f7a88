//! Stream capture, and the calls that it forbids.

use crate::prelude::*;
use crate::stream::Kind;
use crate::thread;
use crate::work::Work;

pub struct Capture {
    graph: GraphId,
    /// The graph is the caller's if it was passed in.
    owns_graph: bool,
    origin: StreamId,
    members: Vec<StreamId>,
    mode: CUstreamCaptureMode,
    thread: u64,
    spoiled: bool,
    /// What the last query was told about the edges to the next node. They are all plain.
    edges: Vec<CUgraphEdgeData>,
}

/// A place in a capture: the nodes that the next one will depend on.
#[derive(Clone)]
pub struct Membership {
    pub capture: u64,
    frontier: Vec<NodeId>,
}

impl Driver {
    pub fn is_capturing(&self, stream: StreamId) -> Result<bool> {
        Ok(self.streams.get(stream)?.capture.is_some())
    }

    /// Invalidates a capture, if it is still open, and passes on the error that did it.
    pub fn spoil(&mut self, capture: u64, error: Error) -> Error {
        self.captures.entry(capture).and_modify(|capture| capture.spoiled = true);
        error
    }

    pub fn check_capture(&self, capture: u64) -> Result<&Capture> {
        let capture = self.captures.get(&capture).ok_or(Error(CUDA_ERROR_CAPTURED_EVENT))?;
        if capture.spoiled { Err(CAPTURE_INVALIDATED) } else { Ok(capture) }
    }

    fn captures_where(&self, matches: impl Fn(&Capture) -> bool) -> Vec<u64> {
        self.captures.iter().filter(|(_, capture)| matches(capture)).map(|(&id, _)| id).collect()
    }

    fn spoil_all(&mut self, captures: Vec<u64>, error: Error) -> Result {
        captures
            .into_iter()
            .map(|id| self.spoil(id, error))
            .reduce(|_, last| last)
            .map_or(Ok(()), Err)
    }

    /// For calls that a capture doesn't record, which the thread's capture mode may forbid.
    pub fn check_unsafe_call(&mut self) -> Result {
        if self.captures.is_empty() {
            return Ok(());
        }
        let conflicts = self.captures_where(|capture| {
            let own =
                capture.thread == thread::id() && capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
            match thread::capture_mode() {
                CU_STREAM_CAPTURE_MODE_GLOBAL => {
                    own || capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL
                }
                CU_STREAM_CAPTURE_MODE_THREAD_LOCAL => own,
                _ => false,
            }
        });
        self.spoil_all(conflicts, CAPTURE_UNSUPPORTED)
    }

    pub fn forbid_capture_on(&mut self, stream: StreamId) -> Result {
        let capture = self.streams.get(stream)?.capture.as_ref().map(|at| at.capture);
        capture.map_or(Ok(()), |capture| Err(self.spoil(capture, CAPTURE_UNSUPPORTED)))
    }

    pub fn forbid_capture_in(&mut self, context: ContextId) -> Result {
        let conflicts = self.captures_with_member(context, |_| true);
        self.spoil_all(conflicts, CAPTURE_UNSUPPORTED)
    }

    /// The legacy stream would have to wait for a blocking stream that is capturing.
    pub fn forbid_implicit_dependency(&mut self, stream: StreamId) -> Result {
        if self.captures.is_empty() {
            return Ok(());
        }
        let conflicts = self.implicit_dependencies(stream)?;
        self.spoil_all(conflicts, CAPTURE_IMPLICIT)
    }

    fn implicit_dependencies(&self, stream: StreamId) -> Result<Vec<u64>> {
        let stream = self.streams.get(stream)?;
        Ok(self.captures_with_member(stream.context, |kind| {
            stream.kind == Kind::Legacy && kind == Kind::Blocking
        }))
    }

    fn captures_with_member(&self, context: ContextId, matches: impl Fn(Kind) -> bool) -> Vec<u64> {
        self.captures_where(|capture| {
            let mut members = capture.members.iter().filter_map(|&id| self.streams.find(id));
            members.any(|member| member.context == context && matches(member.kind))
        })
    }

    pub fn capture_work(&mut self, stream: StreamId, work: Work) -> Result {
        let at = self.streams.get(stream)?.capture.clone().ok_or(ILLEGAL_STATE)?;
        let graph = self.check_capture(at.capture)?.graph;
        let node = self.add_node(graph, at.frontier, work)?;
        self.streams.get_mut(stream)?.capture = Some(Membership { frontier: vec![node], ..at });
        Ok(())
    }

    /// Makes a stream depend on a place in a capture, which draws it into that capture.
    pub fn join_capture(&mut self, id: StreamId, at: Membership) -> Result {
        self.check_capture(at.capture)?;
        let stream = self.streams.get_mut(id)?;
        match &mut stream.capture {
            Some(own) if own.capture == at.capture => own.extend(at.frontier),
            Some(own) => {
                let both = vec![own.capture, at.capture];
                return self.spoil_all(both, CAPTURE_MERGE);
            }
            None if stream.kind == Kind::Legacy => {
                return Err(self.spoil(at.capture, CAPTURE_IMPLICIT));
            }
            None => {
                self.captures.entry(at.capture).and_modify(|capture| capture.members.push(id));
                stream.capture = Some(at);
            }
        }
        Ok(())
    }

    /// For a stream that is being destroyed. A capture can't be ended without its origin.
    pub fn leave_capture(&mut self, stream: StreamId) {
        for id in self.captures_where(|capture| capture.origin == stream) {
            self.close_capture(id);
        }
    }

    fn close_capture(&mut self, id: u64) -> Option<(Capture, Vec<Vec<NodeId>>)> {
        let capture = self.captures.remove(&id)?;
        let places =
            capture.members.iter().filter_map(|&id| self.streams.find_mut(id)?.capture.take());
        let frontiers = places.map(|at| at.frontier).collect();
        Some((capture, frontiers))
    }
}

impl Membership {
    fn extend(&mut self, nodes: Vec<NodeId>) {
        for node in nodes {
            if !self.frontier.contains(&node) {
                self.frontier.push(node);
            }
        }
    }
}

fn begin(
    handle: StreamId,
    mode: CUstreamCaptureMode,
    into: Option<(GraphId, Vec<NodeId>)>,
) -> Result {
    let mut driver = lock()?;
    let origin = driver.usable_stream(handle)?;
    require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
    require(driver.streams.get(origin)?.kind != Kind::Legacy, CAPTURE_UNSUPPORTED)?;
    require(!driver.is_capturing(origin)?, ILLEGAL_STATE)?;
    let owns_graph = into.is_none();
    let (graph, frontier) = into.unwrap_or_else(|| (driver.graphs.create(), Vec::new()));
    driver.graphs.check_nodes(graph, &frontier)?;
    let (id, thread, members) = (client().unique_id(), thread::id(), vec![origin]);
    let (spoiled, edges) = (false, Vec::new());
    let capture = Capture { graph, owns_graph, origin, members, mode, thread, spoiled, edges };
    driver.captures.insert(id, capture);
    driver.streams.get_mut(origin)?.capture = Some(Membership { capture: id, frontier });
    Ok(())
}

fn end(handle: StreamId, out: Ptr<CUgraph>) -> Result {
    let mut driver = lock()?;
    let stream = driver.stream_id(handle)?;
    let id = driver.streams.get(stream)?.capture.as_ref().ok_or(ILLEGAL_STATE)?.capture;
    out.offer(std::ptr::null_mut());
    let capture = driver.captures.get(&id).ok_or(ILLEGAL_STATE)?;
    if capture.origin != stream {
        return Err(driver.spoil(id, CAPTURE_UNMATCHED));
    }
    let any_thread = capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    require(any_thread || capture.thread == thread::id(), CAPTURE_WRONG_THREAD)?;
    let (capture, frontiers) = driver.close_capture(id).ok_or(ILLEGAL_STATE)?;
    let joined = driver.graphs.ancestry(&frontiers[0]);
    let all_joined = frontiers.iter().flatten().all(|node| joined.contains(&node.address()));
    let verdict =
        require(!capture.spoiled, CAPTURE_INVALIDATED).and(require(all_joined, CAPTURE_UNJOINED));
    match verdict {
        Ok(()) => out.offer(capture.graph.raw()),
        Err(_) if capture.owns_graph => driver.graphs.destroy(capture.graph)?,
        Err(_) => {}
    }
    verdict
}

/// Where the optional answers of `cuStreamGetCaptureInfo` go.
struct Details {
    id: Ptr<u64>,
    graph: Ptr<CUgraph>,
    nodes: Ptr<*const CUgraphNode>,
    edges: Ptr<*const CUgraphEdgeData>,
    count: Ptr<usize>,
}

const NO_DETAILS: Details = Details {
    id: Ptr::NULL,
    graph: Ptr::NULL,
    nodes: Ptr::NULL,
    edges: Ptr::NULL,
    count: Ptr::NULL,
};

fn get_info(handle: StreamId, status: Ptr<CUstreamCaptureStatus>, details: Details) -> Result {
    let mut driver = lock()?;
    let driver = &mut *driver;
    let stream = driver.stream_id(handle)?;
    require(details.edges.is_null() || !details.nodes.is_null(), INVALID_VALUE)?;
    let Some(at) = &driver.streams.get(stream)?.capture else {
        require(driver.implicit_dependencies(stream)?.is_empty(), CAPTURE_IMPLICIT)?;
        return Ok(status.write(CU_STREAM_CAPTURE_STATUS_NONE)?);
    };
    details.id.offer(at.capture);
    let Some(capture) = driver.captures.get_mut(&at.capture).filter(|it| !it.spoiled) else {
        return Ok(status.write(CU_STREAM_CAPTURE_STATUS_INVALIDATED)?);
    };
    details.graph.offer(capture.graph.raw());
    details.nodes.offer(at.frontier.as_ptr().cast());
    capture.edges.resize(at.frontier.len(), CUgraphEdgeData::default());
    details.edges.offer(capture.edges.as_ptr());
    details.count.offer(at.frontier.len());
    Ok(status.write(CU_STREAM_CAPTURE_STATUS_ACTIVE)?)
}

fn update_dependencies(handle: StreamId, nodes: Vec<NodeId>, flags: u32) -> Result {
    let mut driver = lock()?;
    let stream = driver.stream_id(handle)?;
    check_flags(flags, CU_STREAM_SET_CAPTURE_DEPENDENCIES)?;
    let mut at = driver.streams.get(stream)?.capture.clone().ok_or(ILLEGAL_STATE)?;
    driver.graphs.check_nodes(driver.check_capture(at.capture)?.graph, &nodes)?;
    if flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES {
        at.frontier.clear();
    }
    at.extend(nodes);
    driver.streams.get_mut(stream)?.capture = Some(at);
    Ok(())
}

fn exchange_mode(mode: Ptr<CUstreamCaptureMode>) -> Result {
    require(mode.read()? <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
    Ok(mode.write(thread::replace_capture_mode(mode.read()?))?)
}

exports! {
    cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream) =>
        begin(stream, CU_STREAM_CAPTURE_MODE_GLOBAL, None);
    cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream, mode) =>
        begin(stream, mode, None);
    cuStreamBeginCaptureToGraph
    | cuStreamBeginCaptureToGraph_ptsz(stream, graph, nodes, _edges, count, mode) =>
        begin(stream, mode, Some((graph, read_handles(nodes, count)?)));
    cuStreamEndCapture | cuStreamEndCapture_ptsz(stream, out) => end(stream, out);
    cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream, status) =>
        get_info(stream, status, NO_DETAILS);
    cuStreamGetCaptureInfo | cuStreamGetCaptureInfo_ptsz(stream, status, id) =>
        get_info(stream, status, Details { id, ..NO_DETAILS });
    cuStreamGetCaptureInfo_v2
    | cuStreamGetCaptureInfo_v2_ptsz(stream, status, id, graph, nodes, count) =>
        get_info(stream, status, Details { id, graph, nodes, count, ..NO_DETAILS });
    cuStreamGetCaptureInfo_v3
    | cuStreamGetCaptureInfo_v3_ptsz(stream, status, id, graph, nodes, edges, count) =>
        get_info(stream, status, Details { id, graph, nodes, edges, count });
    cuStreamUpdateCaptureDependencies
    | cuStreamUpdateCaptureDependencies_ptsz(stream, nodes, count, flags) =>
        update_dependencies(stream, read_handles(nodes, count)?, flags);
    cuStreamUpdateCaptureDependencies_v2
    | cuStreamUpdateCaptureDependencies_v2_ptsz(stream, nodes, _edges, count, flags) =>
        update_dependencies(stream, read_handles(nodes, count)?, flags);
    cuThreadExchangeStreamCaptureMode(mode) => exchange_mode(mode);
}
