//! A WGSL kernel as one of candle's operations, with no copy and no wait by the host.

use candle_core::cuda_backend::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Device, Error, Layout, Shape, Tensor};
use gpulane::{Grid, Kernel, Stream};

const SOFTPLUS: &str = "
    @group(0) @binding(0) var<storage> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(256)
    fn softplus(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&y) { y[id.x] = max(x[id.x], 0) + log(1 + exp(-abs(x[id.x]))); }
    }";

struct Softplus {
    /// candle's own stream, which orders its work and gpulane's.
    stream: Stream,
    kernel: Kernel,
}

impl Softplus {
    fn new(device: &Device) -> gpulane::Result<Self> {
        let theirs = device
            .as_cuda_device()
            .map_err(gpulane::Error::other)?
            .cuda_stream();
        let ours = &gpulane::cuda::devices()?[theirs.context().ordinal()];
        // SAFETY: the owner keeps the stream alive, and candle's work waits for nothing later.
        let stream = unsafe { ours.adopt_stream("candle", theirs.cu_stream().cast(), theirs) }?;
        let kernel = Kernel::wgsl(SOFTPLUS, "softplus")?;
        Ok(Self { stream, kernel })
    }

    /// # Safety
    ///
    /// Both addresses have `len` floats. Their other uses, and their freeing, are on this stream.
    unsafe fn queue(&self, x: u64, y: u64, len: usize) -> gpulane::Result<()> {
        // SAFETY: the stream is never held, so the launch is on it before candle can queue the freeing.
        let [x, y] = [x, y].map(|at| unsafe { self.stream.adopt(at as *mut f32, len, ()) });
        (self.stream).launch(&self.kernel, Grid::threads(len), (&x?, &mut y?))
    }
}

impl CustomOp1 for Softplus {
    fn name(&self) -> &'static str {
        "softplus"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        candle_core::bail!("softplus runs on CUDA; move the tensor there")
    }

    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        let Some((start, end)) = layout.contiguous_offsets() else {
            candle_core::bail!("softplus takes a contiguous tensor; call `contiguous` first")
        };
        let (device, x) = (&x.device, x.as_cuda_slice::<f32>()?.slice(start..end));
        // A `CudaSlice` frees its own memory, so candle allocates the result.
        // SAFETY: the kernel writes all of it.
        let (mut y, stream) = (
            unsafe { device.alloc::<f32>(x.len()) }?,
            device.cuda_stream(),
        );
        {
            // Dropping the guards tells cudarc that the work is queued.
            let ((from, _reading), (to, _writing)) =
                (x.device_ptr(&stream), y.device_ptr_mut(&stream));
            // SAFETY: both have that length, and this program has one stream.
            unsafe { self.queue(from, to, x.len()) }.map_err(Error::wrap)?;
        }
        Ok((
            CudaStorage::wrap_cuda_slice(y, device.clone()),
            layout.shape().clone(),
        ))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::new_cuda(0)?;
    let softplus = Softplus::new(&device)?;
    for _ in 0..10 {
        // The product is still running when the kernel is queued, and the kernel when candle goes on.
        let weights = Tensor::randn(0f32, 0.1, (4096, 4096), &device)?;
        let x = weights.matmul(&weights)?.narrow(0, 1, 4095)?;
        let ours = x.apply_op1_no_bwd(&softplus)?.affine(2.0, 0.0)?;
        let theirs = (x.exp()? + 1.0)?.log()?.affine(2.0, 0.0)?;
        let error = (ours - theirs)?.abs()?.mean_all()?.to_scalar::<f32>()?;
        assert!(error < 1e-5, "the results differ by {error}");
    }
    println!("gpulane's softplus agrees with candle's");
    Ok(())
}
