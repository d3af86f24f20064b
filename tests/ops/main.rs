//! `gpulane::ops` on every backend, against references in `f64`.

mod attention;
mod matmul;
mod tensor;

use std::process::ExitCode;

use gpu_testkit::harness;
use gpulane::mock::Mock;
use gpulane::{Capability, Device, Result, Stream};
use harness::{needing, needing_gpu, test};
use libtest_mimic::{Arguments, Trial};

fn simulated() -> Result<Stream> {
    Mock::builder().build().device(0)?.stream("main")
}

/// One test for each backend. The simulator runs the WGSL kernels, and reports their races, their
/// indices out of range and their reads of unwritten memory.
fn everywhere(name: &str, run: fn(&Stream) -> Result<()>) -> [Trial; 3] {
    let on = |backend: &str, device: fn() -> Result<Device>| {
        test(format!("{backend}::{name}"), move || {
            run(&device()?.stream("main")?)
        })
    };
    let wgpu = on("wgpu", || Ok(gpulane::wgpu::devices()?.remove(0)));
    [
        on("interpreter", || {
            Mock::builder()
                .without(Capability::NativeKernels)
                .build()
                .device(0)
        }),
        needing(wgpu, "a wgpu adapter", gpulane::wgpu::devices().is_ok()),
        needing_gpu(on("cuda", || Ok(gpulane::cuda::devices()?.remove(0)))),
    ]
}

fn main() -> ExitCode {
    let tests = [matmul::tests(), attention::tests()];
    libtest_mimic::run(
        &Arguments::from_args(),
        tests.into_iter().flatten().collect(),
    )
    .exit_code()
}
