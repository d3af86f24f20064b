//! Makes the template of a graph by capturing its operations on a stream that nobody else has.

use std::collections::HashMap;
use std::ptr::{null, null_mut};

use gpu_core::backend::{GraphDescriptor, Origin, Stream as _, StreamDescriptor};
use gpu_core::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::context::{Context, Handle};
use crate::driver::Status;
use crate::driver::sys::{CUgraph, CUgraphNode, CUstreamCaptureMode};
use crate::graph::{Api, Graph, graph_call};
use crate::stream::Stream;

/// A wait for the whole device, on any thread, invalidates every open capture. Capturing runs nothing,
/// so it can start over.
const ATTEMPTS: usize = 8;

/// `CU_STREAM_SET_CAPTURE_DEPENDENCIES`.
const REPLACE: u32 = 1;

/// The nodes that the next captured one will follow.
type Leaves = SmallVec<[CUgraphNode; 1]>;

/// A `CUgraph`, which knows the operation that each of its nodes came from.
pub(crate) struct Template {
    context: &'static Context,
    api: &'static Api,
    pub raw: Handle<CUgraph>,
    /// In the order made.
    nodes: Vec<Handle<CUgraphNode>>,
    /// For each operation, how many nodes there are up to its last.
    pub ends: Vec<usize>,
}

impl Template {
    /// # Safety
    ///
    /// As for `Device::graph`. Nothing else uses `stream`, whose context is current.
    pub unsafe fn capture(
        stream: &Stream,
        api: &'static Api,
        graph: &GraphDescriptor<'_>,
    ) -> Result<Self> {
        let (context, mut cause) = (stream.context, None);
        for _ in 0..ATTEMPTS {
            // The relaxed mode leaves libraries and other threads free to allocate and to query events.
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the stream is alive, and its context is current.
            unsafe { graph_call!(context, api, cuStreamBeginCapture_v2(stream.raw.0, mode)) }?;
            // SAFETY: the stream is capturing, and the caller vouches for the operations.
            let recorded = unsafe { record(stream, api, graph) };
            let mut raw = null_mut();
            // SAFETY: the stream is capturing, and `raw` outlives the call.
            let ended = unsafe { (api.cuStreamEndCapture)(stream.raw.0, &mut raw) };
            let checked = context.driver.check(ended, "cuStreamEndCapture");
            let template = checked.map(|()| Self {
                context,
                api,
                raw: Handle(raw),
                nodes: Vec::new(),
                ends: Vec::new(),
            });
            let made = recorded.and_then(|leaves| template?.with_nodes(&leaves));
            if ended != Status::STREAM_CAPTURE_INVALIDATED {
                return made;
            }
            cause = made.err();
        }
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Err(Error::new(
            ErrorKind::Capture,
            format_args!(
                "CUDA invalidated the capture {ATTEMPTS} times{cause}\n\
                 help: a library call in it, or another thread, waits for the stream or the whole device; \
                 move a library's waits to its `setup`"
            ),
        ))
    }

    /// Lists the nodes. An operation's last node is among the `leaves` after it.
    fn with_nodes(mut self, leaves: &[Leaves]) -> Result<Self> {
        let (context, api, mut count) = (self.context, self.api, 0);
        // SAFETY: the template is alive, and with no list the call only counts.
        unsafe {
            graph_call!(
                context,
                api,
                cuGraphGetNodes(self.raw.0, null_mut(), &mut count)
            )
        }?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            let list = nodes.as_mut_ptr();
            // SAFETY: the list has room for `count` nodes.
            unsafe { graph_call!(context, api, cuGraphGetNodes(self.raw.0, list, &mut count)) }?;
        }
        let (ends, mut end) = (
            HashMap::<_, _>::from_iter(nodes.iter().copied().zip(1..)),
            0,
        );
        for leaves in leaves {
            let theirs = leaves.iter().filter_map(|leaf| ends.get(leaf));
            end = theirs.copied().fold(end, usize::max);
            self.ends.push(end);
        }
        self.nodes = nodes.into_iter().map(Handle).collect();
        Ok(self)
    }

    /// The node of an operation that has exactly one.
    pub fn only_node(&self, op: usize) -> Option<CUgraphNode> {
        let start = op.checked_sub(1).map_or(0, |before| self.ends[before]);
        (self.ends[op] == start + 1).then(|| self.nodes[start].0)
    }
}

/// Queues the operations, and gives the leaves after each.
///
/// # Safety
///
/// As for [`Template::capture`], and `stream` is capturing.
unsafe fn record(stream: &Stream, api: &Api, graph: &GraphDescriptor<'_>) -> Result<Vec<Leaves>> {
    let (context, raw, origin) = (stream.context, stream.raw.0, Origin::caller());
    let mut all = Vec::<Leaves>::with_capacity(graph.ops.len());
    for (at, op) in graph.ops.iter().enumerate() {
        if let Some(dependencies) = graph.dependencies {
            let mut nodes =
                Leaves::from_iter(dependencies[at].iter().flat_map(|&op| all[op].clone()));
            nodes.sort_unstable();
            nodes.dedup();
            let (list, count) = (nodes.as_mut_ptr(), nodes.len());
            // SAFETY: the nodes are of this capture, and the list outlives the call.
            unsafe {
                graph_call!(
                    context,
                    api,
                    cuStreamUpdateCaptureDependencies(raw, list, count, REPLACE)
                )
            }?;
        }
        // SAFETY: the caller vouches for the operations. A capturing stream runs nothing, so their
        // order and their memory's life are left to whoever submits the graph.
        op.with(|op| unsafe { stream.submit(op, &origin) })?;
        let (mut status, mut list, mut count) = (0, null(), 0);
        // SAFETY: the outputs outlive the call. The list is valid until the stream's next call.
        unsafe {
            let (id, template) = (null_mut(), null_mut());
            graph_call!(
                context,
                api,
                cuStreamGetCaptureInfo_v2(raw, &mut status, id, template, &mut list, &mut count)
            )?;
            all.push((0..count).map(|at| *list.add(at)).collect());
        }
    }
    Ok(all)
}

impl Drop for Template {
    fn drop(&mut self) {
        let (context, api) = (self.context, self.api);
        // SAFETY: it is destroyed once, and what was made of it runs without it.
        context.release(|_| unsafe { graph_call!(context, api, cuGraphDestroy(self.raw.0)) });
    }
}

/// Prepares the operations of `descriptor` to run as one.
///
/// # Safety
///
/// As for `Device::graph`.
pub(crate) unsafe fn capture(
    context: &'static Context,
    api: &'static Api,
    descriptor: &GraphDescriptor<'_>,
) -> Result<Graph> {
    let _entered = context.enter()?;
    // SAFETY: the stream is new and its context is current. The caller vouches for the rest.
    let template = unsafe { Template::capture(&new_stream(context)?, api, descriptor) }?;
    Graph::new(context, api, template, descriptor)
}

pub(crate) fn new_stream(context: &'static Context) -> Result<Stream> {
    Stream::new(context, &StreamDescriptor::new("capture"))
}
