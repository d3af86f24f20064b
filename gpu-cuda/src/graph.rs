//! [Graphs](https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__GRAPH.html) that are ready to launch.

use std::any::Any;
use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use gpu_core::Result;
use gpu_core::backend::{self, GraphDescriptor, Module, Op, OwnedOp};
use gpu_core::internal::lock;

use crate::capture::{Template, new_stream};
use crate::context::{Context, Handle, RawStream, foreign};
use crate::driver::sys::{CUgraph, CUgraphExec, CUgraphNode, CUstream, CUstreamCaptureMode};
use crate::driver::{Driver, Status};
use crate::kernel;
use crate::loader::functions;
use crate::stream::Stream;

/// Room for a struct that only the driver reads and writes.
type Opaque = [u64; 16];

// Since CUDA 12.0.
functions!(Api -> Status {
    fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    fn cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut usize);
    fn cuStreamUpdateCaptureDependencies(CUstream, *mut CUgraphNode, usize, c_uint);
    fn cuStreamEndCapture(CUstream, *mut CUgraph);
    fn cuGraphGetNodes(CUgraph, *mut CUgraphNode, *mut usize);
    fn cuGraphKernelNodeGetParams_v2(CUgraphNode, *mut Opaque);
    fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    fn cuGraphDestroy(CUgraph);
    fn cuGraphLaunch(CUgraphExec, CUstream);
    fn cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const Opaque);
    fn cuGraphExecUpdate_v2(CUgraphExec, CUgraph, *mut Opaque);
    fn cuGraphExecDestroy(CUgraphExec);
});

/// Calls a function of [`Api`], and gives a `Result` that names it.
macro_rules! graph_call {
    ($context:expr, $api:expr, $function:ident($($arg:expr),* $(,)?)) => {
        $context.driver.check(($api.$function)($($arg),*), stringify!($function))
    };
}
pub(crate) use graph_call;

/// The driver's functions for graphs, if it has them all.
pub(crate) fn api(driver: &Driver) -> Option<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(|| Api::load(&driver.library).ok()).as_ref()
}

/// The kernel of each operation that is a launch.
type Modules = Vec<Option<Arc<dyn Module>>>;

pub(crate) struct Graph {
    context: &'static Context,
    api: &'static Api,
    /// The driver does not synchronise the uses of a graph.
    raw: Mutex<Handle<CUgraphExec>>,
    /// What it was made from. Updates name their nodes by those of this, whatever has changed since.
    template: Template,
    /// Kernels stay loaded while the graph, or its template, refers to them.
    modules: Modules,
    _template_modules: Modules,
    /// For capturing updates.
    stream: Option<Stream>,
}

fn module_of(op: &OwnedOp) -> Option<Arc<dyn Module>> {
    op.with(|op| match op {
        Op::Launch(launch) => Some(launch.module.clone()),
        _ => None,
    })
}

impl Graph {
    /// `template` is a capture of `descriptor`.
    pub fn new(
        context: &'static Context,
        api: &'static Api,
        template: Template,
        descriptor: &GraphDescriptor<'_>,
    ) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, null_mut());
        // SAFETY: the template is alive, and `raw` outlives the call.
        unsafe {
            graph_call!(
                context,
                api,
                cuGraphInstantiateWithFlags(&mut raw, template.raw.0, 0)
            )
        }?;
        let modules = Vec::from_iter(descriptor.ops.iter().map(module_of));
        Ok(Self {
            context,
            api,
            raw: Mutex::new(Handle(raw)),
            template,
            _template_modules: modules.clone(),
            modules,
            stream: None,
        })
    }

    pub fn of(graph: &dyn backend::Graph) -> Result<&Self> {
        (graph as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| foreign("a graph"))
    }

    /// For each operation, how many nodes there are up to its last.
    pub fn node_counts(&self) -> &[usize] {
        &self.template.ends
    }

    /// # Safety
    ///
    /// As for `Stream::submit` of each of the graph's operations.
    #[inline(never)]
    pub unsafe fn launch(graph: &dyn backend::Graph, stream: RawStream) -> Result<()> {
        let graph = Self::of(graph)?;
        let (_entered, raw) = (graph.context.enter()?, lock(&graph.raw));
        // SAFETY: both handles are alive and of the current context. The caller vouches for the rest.
        unsafe { graph_call!(graph.context, graph.api, cuGraphLaunch(raw.0, stream.raw.0)) }
    }

    /// Captures only the `changed` operations, and gives their parameters to the graph's nodes. Says
    /// whether it could: each must be one launch of the kernel that it was.
    ///
    /// # Safety
    ///
    /// As for `update` and [`Template::capture`].
    unsafe fn set_launches(
        &self,
        stream: &Stream,
        ops: &[OwnedOp],
        changed: &[usize],
    ) -> Result<bool> {
        // A library may pick other attributes for its launch, which are not among the parameters.
        let node = |&at: &usize| {
            let (old, new) = (self.modules[at].as_ref()?, module_of(&ops[at])?);
            let is_same = Arc::ptr_eq(old, &new) && !kernel::is_library(&*new);
            self.template.only_node(at).filter(|_| is_same)
        };
        let Some(nodes) = changed.iter().map(node).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let (api, ops) = (
            self.api,
            Vec::from_iter(changed.iter().map(|&at| ops[at].clone())),
        );
        // SAFETY: this is what the caller promises.
        let launches = unsafe { Template::capture(stream, api, &GraphDescriptor::new(&ops)) }?;
        let raw = lock(&self.raw);
        // SAFETY: the nodes are alive, and the driver copies what the parameters point to.
        let set = |node, from| unsafe {
            let mut parameters = Opaque::default();
            (api.cuGraphKernelNodeGetParams_v2)(from, &mut parameters) == Status::SUCCESS
                && (api.cuGraphExecKernelNodeSetParams_v2)(raw.0, node, &parameters)
                    == Status::SUCCESS
        };
        let mut nodes = nodes.into_iter().enumerate();
        Ok(nodes.all(|(at, node)| launches.only_node(at).is_some_and(|from| set(node, from))))
    }
}

impl backend::Graph for Graph {
    // Each way is slower and more general than the last, and mends what a refusal left half done.
    unsafe fn update(
        &mut self,
        descriptor: &GraphDescriptor<'_>,
        changed: &[usize],
    ) -> Result<bool> {
        let (context, api, _entered) = (self.context, self.api, self.context.enter()?);
        let stream = self.stream.take().map_or_else(|| new_stream(context), Ok)?;
        // SAFETY: the stream is this graph's alone, and its context is current. Both handles of the
        // update are alive. The caller vouches for the rest.
        unsafe {
            if !self.set_launches(&stream, descriptor.ops, changed)? {
                let new = Template::capture(&stream, api, descriptor)?;
                let (raw, mut why_not) = (lock(&self.raw).0, Opaque::default());
                if new.ends == self.template.ends
                    && (api.cuGraphExecUpdate_v2)(raw, new.raw.0, &mut why_not) == Status::SUCCESS
                {
                    self.modules = descriptor.ops.iter().map(module_of).collect();
                } else {
                    *self = Self::new(context, api, new, descriptor)?;
                }
            }
        }
        self.stream = Some(stream);
        Ok(true)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (context, api, raw) = (self.context, self.api, lock(&self.raw).0);
        // SAFETY: it is destroyed once. The driver frees it when its launches have ended.
        context.release(|_| unsafe { graph_call!(context, api, cuGraphExecDestroy(raw)) });
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({:?})", self.context)
    }
}
