//! [Graphs](https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__GRAPH.html), made by capturing
//! a stream that nobody else has.

use std::any::Any;
use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUresult, CUstream, CUstreamCaptureMode};
use gpu_core::Result;
use gpu_core::backend::{self, GraphDescriptor, Origin, Stream as _, StreamDescriptor};
use gpu_core::internal::lock;

use crate::context::{Context, Handle, foreign};
use crate::driver::{Driver, Status};
use crate::libraries::functions;
use crate::stream::Stream;

// Since CUDA 11.4.
functions!(Api -> Status {
    fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    fn cuStreamEndCapture(CUstream, *mut CUgraph);
    fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    fn cuGraphDestroy(CUgraph);
    fn cuGraphLaunch(CUgraphExec, CUstream);
    fn cuGraphExecDestroy(CUgraphExec);
});

const INVALIDATED: c_uint = CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as c_uint;

/// The driver's functions for graphs, if it has them all.
pub(crate) fn api(driver: &Driver) -> Option<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(|| Api::load(&driver.library).ok()).as_ref()
}

pub(crate) struct Graph {
    context: &'static Context,
    api: &'static Api,
    /// The driver does not synchronise the uses of a graph.
    raw: Mutex<Handle<CUgraphExec>>,
}

impl backend::Graph for Graph {}

impl Graph {
    /// `None` if another library spoils the capture, as a device-wide sync on any thread does.
    ///
    /// # Safety
    ///
    /// As for `Device::graph`.
    pub unsafe fn new(
        context: &'static Context,
        graph: &GraphDescriptor<'_>,
    ) -> Result<Option<Self>> {
        let driver = context.driver;
        let Some(api) = api(driver) else {
            return Ok(None);
        };
        let stream = Stream::new(context, &StreamDescriptor::new("capture"))?;
        let _entered = context.enter()?;
        // The relaxed mode leaves other threads free to allocate and to query events.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive, and its context is current.
        let begun = unsafe { (api.cuStreamBeginCapture_v2)(stream.raw.0, mode) };
        driver.check(begun, "cuStreamBeginCapture")?;
        let recorded = graph.ops.iter().try_for_each(|op| {
            // SAFETY: the caller vouches for the operations. A capturing stream runs nothing, so
            // their order and their memory's life are left to whoever submits the graph.
            op.with(|op| unsafe { stream.submit(op, &Origin::caller()) })
        });
        let (mut template, mut raw) = (null_mut(), null_mut());
        // SAFETY: the stream is capturing, and `template` outlives the call.
        let ended = unsafe { (api.cuStreamEndCapture)(stream.raw.0, &mut template) };
        if ended.0 == INVALIDATED {
            return Ok(None);
        }
        driver.check(ended, "cuStreamEndCapture")?;
        let made = recorded.and_then(|()| {
            // SAFETY: the template is alive, and `raw` outlives the call.
            let made = unsafe { (api.cuGraphInstantiateWithFlags)(&mut raw, template, 0) };
            driver.check(made, "cuGraphInstantiate")
        });
        // SAFETY: the template is destroyed once, and what was made of it does not need it.
        let _ = unsafe { (api.cuGraphDestroy)(template) };
        made.map(|()| {
            let raw = Mutex::new(Handle(raw));
            Some(Self { context, api, raw })
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit` of each of the graph's operations.
    #[inline(never)]
    pub unsafe fn launch(graph: &dyn backend::Graph, stream: &Stream) -> Result<()> {
        let graph = (graph as &dyn Any).downcast_ref::<Self>();
        let graph = graph.ok_or_else(|| foreign("a graph"))?;
        let (_entered, raw) = (graph.context.enter()?, lock(&graph.raw));
        // SAFETY: both handles are alive and of the current context. The caller vouches for the rest.
        let status = unsafe { (graph.api.cuGraphLaunch)(raw.0, stream.raw.0) };
        graph.context.driver.check(status, "cuGraphLaunch")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.context.release(|driver| {
            // SAFETY: it is destroyed once. The driver frees it when its launches have ended.
            let status = unsafe { (self.api.cuGraphExecDestroy)(lock(&self.raw).0) };
            driver.check(status, "cuGraphExecDestroy")
        });
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({:?})", self.context)
    }
}
