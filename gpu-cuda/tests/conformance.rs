//! The contract on the first CUDA device, if there is one.

gpu_conformance::suite!(
    gpu_conformance::Subject::new("cuda", gpu_cuda::backend).may_be_unavailable()
);
