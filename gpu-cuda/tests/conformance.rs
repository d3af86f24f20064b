//! The contract on the first CUDA device, if there is one and it has NVRTC and NCCL.

use gpu_conformance::Subject;
use gpu_cuda::libraries::{nccl, nvrtc};

gpu_conformance::suite!(
    Subject::new("cuda", || {
        let backend = gpu_cuda::backend()?;
        nvrtc().and(nccl()).and(Ok(backend))
    })
    .may_be_unavailable()
);
