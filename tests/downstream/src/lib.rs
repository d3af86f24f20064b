//! A crate that uses gpulane beside cudarc, and chooses cudarc's version and linking itself.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use gpulane::{Device, Result, Stream};

/// cudarc's stream as one of gpulane's.
pub fn adopt(device: &Device, stream: Arc<CudaStream>) -> Result<Stream> {
    // SAFETY: the owner keeps the stream alive.
    Ok(unsafe { device.adopt_stream("cudarc", stream.cu_stream().cast(), stream) }?)
}

#[cfg(feature = "old")]
const _: () = assert!(cudarc::driver::sys::CUDA_VERSION == 12000);
#[cfg(feature = "linked")]
const _: () = assert!(cudarc::driver::sys::CUDA_VERSION == 13000);
