//! A safe matrix product: cuBLAS's `sgemm` as a library call, with a WGSL twin for other devices.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::cublas::result::{create_handle, set_stream, sgemm};
use cudarc::cublas::sys::{
    cublasHandle_t, cublasOperation_t::CUBLAS_OP_N, cublasSetWorkspace_v2, is_culib_present,
};
use gpulane::{Error, ErrorKind, Kernel, LaunchArgs, LibraryCall, NativeKernel, Result};

const TWIN: &str = "
    @group(0) @binding(0) var<uniform> shape: vec3<i32>;
    @group(0) @binding(1) var<storage> a: array<f32>;
    @group(0) @binding(2) var<storage> b: array<f32>;
    @group(0) @binding(3) var<storage, read_write> c: array<f32>;

    @compute @workgroup_size(64)
    fn multiply(@builtin(global_invocation_id) id: vec3<u32>) {
        let k = u32(shape.y);
        let n = u32(shape.z);
        if id.x >= arrayLength(&c) { return; }
        var sum = 0.0;
        for (var at = 0u; at < k; at++) { sum += a[id.x / n * k + at] * b[at * n + id.x % n]; }
        c[id.x] = sum;
    }";

/// `([m, k, n], &a, &b, &mut c)`: `c = a × b`, for row-major matrices of `m × k`, `k × n` and `m × n`
/// elements. Launch it with a thread for each element of `c`, which the twin needs.
pub fn multiply() -> Result<Kernel> {
    let declaration = NativeKernel::library("sgemm", queue)
        .setup(make_handle)
        .value::<[i32; 3]>("shape")
        .reads::<f32>("a")
        .reads::<f32>("b")
        .writes::<f32>("c")
        .scratch("workspace", 32 << 20)
        .requires("the buffers are matrices of its shape", fits)
        .twin(&Kernel::wgsl(TWIN, "multiply")?);
    // SAFETY: cuBLAS queues kernels on the given stream alone. With a shape that fits, they read only
    // `a` and `b`, and write only `c` and the launch's own workspace.
    unsafe { declaration.declare() }
}

fn fits(launch: &LaunchArgs<'_>) -> Result<bool> {
    let [m, k, n] = launch.value::<[i32; 3]>("shape")?.map(i64::from);
    let lengths = [launch.len("a")?, launch.len("b")?, launch.len("c")?];
    Ok(m.min(k).min(n) > 0 && lengths.map(|len| len as i64) == [m * k, k * n, m * n])
}

struct Handle(cublasHandle_t);

// SAFETY: any thread may use a handle of cuBLAS.
unsafe impl Send for Handle {}

/// One for each device. A handle has a stream and a workspace, so threads take turns with it.
fn handles() -> MutexGuard<'static, BTreeMap<usize, Handle>> {
    static HANDLES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());
    HANDLES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn make_handle(device: usize) -> Result<()> {
    // SAFETY: this only loads NVIDIA's library. Without it, cudarc's next call would panic.
    if !unsafe { is_culib_present() } {
        let help = "cuBLAS was not found; install it, and put its folder in LD_LIBRARY_PATH";
        return Err(Error::new(ErrorKind::Unavailable, help));
    }
    if let Entry::Vacant(entry) = handles().entry(device) {
        entry.insert(Handle(create_handle().map_err(Error::other)?));
    }
    Ok(())
}

fn queue(call: &LibraryCall<'_>) -> Result<()> {
    let [m, k, n] = call.value::<[i32; 3]>("shape")?;
    let (a, b, c) = (call.pointer("a")?, call.pointer("b")?, call.pointer("c")?);
    let (workspace, bytes) = (call.pointer("workspace")?, call.len("workspace")?);
    let (handles, plain) = (handles(), CUBLAS_OP_N);
    let handle = handles[&call.device()].0;
    // SAFETY: the handle is this device's and is locked, and the launch has checked the shape.
    unsafe {
        set_stream(handle, call.stream().cast())
            .and_then(|()| cublasSetWorkspace_v2(handle, workspace, bytes).result())
            // cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ × aᵀ.
            .and_then(|()| {
                let (a, b, c) = (a.cast(), b.cast(), c.cast());
                sgemm(handle, plain, plain, n, m, k, &1.0, b, n, a, k, &0.0, c, n)
            })
    }
    .map_err(Error::other)
}
