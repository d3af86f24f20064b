//! A kernel in CUDA C++, with a WGSL twin that runs wherever CUDA does not.

use gpulane::{Grid, Kernel, NativeKernel, Result};

/// `__sinf` is a hardware instruction that WGSL has no way to ask for.
const CUDA: &str = r#"
    extern "C" __global__ void wave(float rate, float* y, size_t n) {
        size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
        if (i < n) y[i] = __sinf(rate * i);
    }"#;

const WGSL: &str = "
    @group(0) @binding(0) var<uniform> rate: f32;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;

    @compute @workgroup_size(128)
    fn wave(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&y) { y[id.x] = sin(rate * f32(id.x)); }
    }";

fn main() -> Result<()> {
    let declaration = NativeKernel::cuda(CUDA, "wave")
        .value::<f32>("rate")
        .writes::<f32>("y")
        .with_length()
        .group_size([128, 1, 1])
        .twin(&Kernel::wgsl(WGSL, "wave")?);
    // SAFETY: the parameters are the code's, and on any grid it touches only y[0..n].
    let wave = unsafe { declaration.declare() }?;

    let device = gpulane::default_device()?;
    let stream = device.stream("main")?;
    let mut y = stream.empty::<f32>(5)?;
    stream.launch(
        &wave,
        Grid::threads(5),
        (std::f32::consts::FRAC_PI_4, &mut y),
    )?;
    println!("{device}: {:.3?}", stream.download(&y)?.wait()?);
    Ok(())
}
