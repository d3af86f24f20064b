//! Makes a graph by capturing its operations on a stream that nobody else has.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};
use gpu_core::backend::{GraphDescriptor, Origin, Stream as _, StreamDescriptor};
use gpu_core::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::driver::Status;
use crate::graph::{Api, Graph};
use crate::stream::Stream;

/// A wait for the whole device, on any thread, invalidates every open capture. Capturing runs nothing,
/// so it can start over.
const ATTEMPTS: usize = 8;

/// # Safety
///
/// As for `Device::graph`.
pub(crate) unsafe fn capture(
    context: &'static Context,
    api: &'static Api,
    graph: &GraphDescriptor<'_>,
) -> Result<Graph> {
    let (driver, _entered) = (context.driver, context.enter()?);
    let (stream, mut cause) = (
        Stream::new(context, &StreamDescriptor::new("capture"))?,
        None,
    );
    for _ in 0..ATTEMPTS {
        // The relaxed mode leaves libraries and other threads free to allocate and to query events.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive, and its context is current.
        let begun = unsafe { (api.cuStreamBeginCapture_v2)(stream.raw.0, mode) };
        driver.check(begun, "cuStreamBeginCapture")?;
        let recorded = graph.ops.iter().try_for_each(|op| {
            // SAFETY: the caller vouches for the operations. A capturing stream runs nothing, so
            // their order and their memory's life are left to whoever submits the graph.
            op.with(|op| unsafe { stream.submit(op, &Origin::caller()) })
        });
        let mut template = null_mut();
        // SAFETY: the stream is capturing, and `template` outlives the call.
        let ended = unsafe { (api.cuStreamEndCapture)(stream.raw.0, &mut template) };
        let recorded = recorded.and(driver.check(ended, "cuStreamEndCapture"));
        if ended == Status::of(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) {
            cause = recorded.err();
            continue;
        }
        // SAFETY: a capture that has ended well gives a template of the current context.
        let made = recorded.and_then(|()| unsafe { Graph::new(context, api, template) });
        if ended == Status::SUCCESS {
            // SAFETY: the template is destroyed once, and what was made of it does not need it.
            let _ = unsafe { (api.cuGraphDestroy)(template) };
        }
        return made;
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
