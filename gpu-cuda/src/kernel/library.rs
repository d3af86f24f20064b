//! Kernels whose code is a closure that calls a library.

use std::sync::Arc;

use gpu_core::Result;
use gpu_core::backend::{KernelCode, Launch, Library, Module};

use crate::context::{Context, RawStream};

#[derive(Debug)]
pub(super) struct LibraryKernel {
    code: Arc<KernelCode>,
    library: Library,
}

impl Module for LibraryKernel {}

impl LibraryKernel {
    pub fn load(context: &Context, code: &Arc<KernelCode>, library: &Library) -> Result<Self> {
        let _entered = context.enter_anew()?;
        // SAFETY: the device's context is current.
        unsafe { library.set_up(code, context.ordinal) }?;
        Ok(Self {
            code: code.clone(),
            library: library.clone(),
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[inline(never)]
    pub unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        let (_entered, device) = (stream.context.enter_anew()?, stream.context.ordinal);
        // SAFETY: the caller vouches that the launch is this kernel's and that it was loaded on the
        // stream's device, whose context is current.
        unsafe { (self.library).queue(&self.code, device, stream.raw.0.cast(), launch) }
    }
}
