//! CUDA graphs with NCCL's calls in them. NCCL frees a communicator only after its graphs.

use std::any::Any;
use std::fmt;
use std::ptr::null_mut;

use gpu_core::{Result, backend};

use crate::capture::new_stream;
use crate::context::{Context, Handle, foreign};
use crate::driver::sys::{CUgraphExec, CUstreamCaptureMode};
use crate::graph::{Api, graph_call};
use crate::stream::Stream;

pub(super) struct Graph {
    context: &'static Context,
    api: &'static Api,
    raw: Handle<CUgraphExec>,
}

impl backend::Graph for Graph {}

impl Graph {
    /// # Safety
    ///
    /// As for `Collective::graph`.
    pub unsafe fn capture(
        context: &'static Context,
        api: &'static Api,
        record: &mut dyn FnMut(&dyn backend::Stream) -> Result<()>,
    ) -> Result<Self> {
        let (_entered, stream) = (context.enter()?, new_stream(context)?);
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (mut template, mut raw) = (null_mut(), null_mut());
        // SAFETY: the stream is new and its context is current. Both outputs outlive their calls, and
        // the template is destroyed once. What is made of it does not need it.
        unsafe {
            graph_call!(context, api, cuStreamBeginCapture_v2(stream.raw.0, mode))?;
            let recorded = record(&stream);
            graph_call!(
                context,
                api,
                cuStreamEndCapture(stream.raw.0, &mut template)
            )?;
            let made = recorded.and_then(|()| {
                graph_call!(
                    context,
                    api,
                    cuGraphInstantiateWithFlags(&mut raw, template, 0)
                )
            });
            let _ = (api.cuGraphDestroy)(template);
            made?;
        }
        let raw = Handle(raw);
        Ok(Self { context, api, raw })
    }

    /// # Safety
    ///
    /// As for `Collective::replay`. A rank's calls never overlap, so nor do the uses of its graph.
    pub unsafe fn launch(graph: &dyn backend::Graph, stream: &Stream) -> Result<()> {
        let graph = (graph as &dyn Any).downcast_ref();
        let &Self { context, api, raw } = graph.ok_or_else(|| foreign("a graph"))?;
        let _entered = context.enter()?;
        // SAFETY: both handles are alive and of the current context. The caller vouches for the rest.
        unsafe { graph_call!(context, api, cuGraphLaunch(raw.0, stream.raw.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Self { context, api, raw } = *self;
        // SAFETY: it is destroyed once. The driver frees it when its launches have ended.
        context.release(|_| unsafe { graph_call!(context, api, cuGraphExecDestroy(raw.0)) });
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({:?}, with collectives)", self.context)
    }
}
