//! [Graphs](https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__GRAPH.html) that are ready to launch.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUstream, CUstreamCaptureMode};
use gpu_core::Result;
use gpu_core::backend;
use gpu_core::internal::lock;

use crate::context::{Context, Handle, RawStream, foreign};
use crate::driver::{Driver, Status};
use crate::loader::functions;

// Since CUDA 11.4.
functions!(Api -> Status {
    fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    fn cuStreamEndCapture(CUstream, *mut CUgraph);
    fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    fn cuGraphDestroy(CUgraph);
    fn cuGraphLaunch(CUgraphExec, CUstream);
    fn cuGraphExecDestroy(CUgraphExec);
});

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
    /// # Safety
    ///
    /// `template` is alive and of `context`, which is current.
    pub unsafe fn new(
        context: &'static Context,
        api: &'static Api,
        template: CUgraph,
    ) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the template is alive, and `raw` outlives the call.
        let made = unsafe { (api.cuGraphInstantiateWithFlags)(&mut raw, template, 0) };
        context.driver.check(made, "cuGraphInstantiate")?;
        let raw = Mutex::new(Handle(raw));
        Ok(Self { context, api, raw })
    }

    /// # Safety
    ///
    /// As for `Stream::submit` of each of the graph's operations.
    #[inline(never)]
    pub unsafe fn launch(graph: &dyn backend::Graph, stream: RawStream) -> Result<()> {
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
