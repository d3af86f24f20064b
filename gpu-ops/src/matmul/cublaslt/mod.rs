//! Products through cuBLASLt, as a library call.
//!
//! cuBLASLt is column-major, and the same memory read that way is the transpose. So it is asked for
//! `cᵀ = bᵀ × aᵀ`. It caches its own choice of algorithm for each shape.

mod api;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use api::{Api, Heuristic, Raw};
use gpu_core::{
    AsSlice, AsSliceMut, Device, Error, ErrorKind, Grid, LibraryCall, NativeKernel, NumberType,
    Result, SliceMut, Stream,
};

use super::portable;
use super::product::{Operands, Product, Stored, with_operands};
use crate::Float;
use crate::kernels::Kernels;

/// What NVIDIA recommends from Hopper on.
const WORKSPACE: usize = 32 << 20;

// The attributes and values of `cublasLt.h`.
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
const DESC_TRANSA: c_int = 3;
const DESC_TRANSB: c_int = 4;
const DESC_EPILOGUE: c_int = 7;
const DESC_BIAS_POINTER: c_int = 8;
const EPILOGUE_NONE: u32 = 1;
const EPILOGUE_BIAS: u32 = 4;
const EPILOGUE_GELU: u32 = 32;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENT_BYTES: [c_int; 4] = [5, 6, 7, 8];
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;

/// The `cudaDataType` of a [`Float`].
fn data_type(element: NumberType) -> c_int {
    match element {
        NumberType::F64 => 1,
        NumberType::F16 => 2,
        NumberType::Bf16 => 14,
        _ => 0,
    }
}

pub(super) fn takes<T: Float>(device: &Device, product: &Product) -> bool {
    let oldest = if T::TYPE == NumberType::Bf16 { 8 } else { 7 };
    let fits = |Stored { layout, .. }: &Stored| {
        let mut numbers = layout.sizes.iter().chain(&layout.strides[1..]);
        numbers.all(|&number| i32::try_from(number).is_ok())
    };
    device.backend() == "cuda"
        && device.info().compute_capability >= Some((oldest, 0))
        && product.depth > 0
        && product.stored().iter().all(fits)
        && api::get().is_some()
}

#[track_caller]
pub(super) fn run<T: Float, U: Float>(stream: &Stream, operands: Operands<'_, T, U>) -> Result<()> {
    static KERNELS: Kernels<[NumberType; 2]> = Kernels::new();
    let kernel = KERNELS.get([T::TYPE, U::TYPE], |&elements| {
        let api = api::get()
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "cuBLASLt was not found"))?;
        // SAFETY: the launch below is the only one, and passes checked operands of these types.
        let call = NativeKernel::library("matmul", move |call| unsafe {
            multiply(api, elements, call)
        });
        let call = with_operands::<T, U>(call).scratch("workspace", WORKSPACE);
        // SAFETY: cuBLASLt queues capturable work on the given stream, and has a workspace for each call.
        unsafe {
            call.setup(move |device| handle(api, device).map(drop))
                .declare_unchecked()
        }
    })?;

    let Operands {
        mut product,
        a,
        b,
        mut bias,
        mut c,
    } = operands;
    // cuBLASLt adds a bias only along the contiguous axis, and its GELU is only as exact as 16 bits.
    let (no_bias, activates_after) = (bias.slice(..0)?, product.gelu != 0 && size_of::<U>() > 2);
    let finish = |product, bias, c: SliceMut<'_, U>| {
        portable::finish(stream, product, stream.empty(0)?.as_slice(), bias, c)
    };
    let rest = Product {
        beta: 1.0,
        bias: [0; 3],
        ..product
    };
    if product.bias[1] != 0 {
        kernel.load(stream.device())?;
        finish(Product { gelu: 0, ..product }, bias, c.as_slice_mut())?;
        (product, bias) = (rest, no_bias);
    }
    {
        product.gelu &= u32::from(!activates_after);
        let _declared = product.workload::<T, U>().enter();
        let arguments = (product, a, b, bias, c.as_slice_mut());
        // SAFETY: `Operands` lie inside their slices, and cuBLASLt touches only what their strides reach.
        unsafe { stream.launch_unchecked(&kernel, Grid::groups([1; 3]), arguments) }?;
    }
    match activates_after {
        true => finish(rest, no_bias, c),
        false => Ok(()),
    }
}

/// The handle of the device whose context is current. All threads may use it at once.
fn handle(api: &Api, device: usize) -> Result<Raw> {
    static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    let mut handles = HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&address) = handles.get(&device) {
        return Ok(address as Raw);
    }
    let mut raw = std::ptr::null_mut();
    // SAFETY: it writes only `raw`.
    api.check(unsafe { (api.cublasLtCreate)(&mut raw) }, "starting")?;
    handles.insert(device, raw as usize);
    Ok(raw)
}

/// # Safety
///
/// The call's arguments are [`Operands`] of these element types that [`takes`] accepts.
unsafe fn multiply(
    api: &Api,
    [factors, results]: [NumberType; 2],
    call: &LibraryCall<'_>,
) -> Result<()> {
    let p: Product = call.value("product")?;
    let (a, b, c) = (call.pointer("a")?, call.pointer("b")?, call.pointer("c")?);
    let [a_stored, b_stored, c_stored] = p.stored();
    let layout = |element, Stored { layout, .. }: &Stored| {
        let ([batch, lines, length], [stride, pitch, _]) = (layout.sizes, layout.strides);
        api.layout(
            data_type(element),
            length as u64,
            lines as u64,
            pitch as i64,
        )?
        .with(LAYOUT_BATCH_COUNT, batch as i32)?
        .with(LAYOUT_STRIDED_BATCH_OFFSET, stride as i64)
    };
    let (a_layout, b_layout) = (layout(factors, &a_stored)?, layout(factors, &b_stored)?);
    let c_layout = layout(results, &c_stored)?;

    let (wide, narrow) = ([p.alpha, p.beta], [p.alpha as f32, p.beta as f32]);
    let in_f32 = narrow
        .each_ref()
        .map(|it| std::ptr::from_ref(it).cast::<c_void>());
    let (compute, scale, [alpha, beta]) = match factors {
        NumberType::F64 => (
            COMPUTE_64F,
            factors,
            wide.each_ref().map(|it| std::ptr::from_ref(it).cast()),
        ),
        NumberType::F32 if p.tf32 != 0 => (COMPUTE_32F_FAST_TF32, factors, in_f32),
        _ => (COMPUTE_32F, NumberType::F32, in_f32),
    };
    let mut operation = (api.operation(compute, data_type(scale))?)
        .with(DESC_TRANSA, i32::from(b_stored.transposed))?
        .with(DESC_TRANSB, i32::from(a_stored.transposed))?;
    let (mut bias, mut epilogue) = (0, p.gelu * EPILOGUE_GELU);
    if p.bias[2] != 0 {
        (bias, epilogue) = (call.pointer("bias")? as usize, epilogue | EPILOGUE_BIAS);
        operation = operation.with(DESC_BIAS_POINTER, bias)?;
    }
    let operation = operation.with(DESC_EPILOGUE, epilogue.max(EPILOGUE_NONE))?;

    // A product that is split along its depth must be summed in full precision, and in a fixed order.
    let mut preference = (api.preference()?)
        .with(PREF_MAX_WORKSPACE_BYTES, WORKSPACE as u64)?
        .with(PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
    let addresses = [b as usize, a as usize, c as usize | bias, c as usize | bias];
    for (attribute, address) in PREF_MIN_ALIGNMENT_BYTES.into_iter().zip(addresses) {
        preference = preference.with(attribute, 1u32 << (address | 256).trailing_zeros())?;
    }

    let (handle, workspace) = (handle(api, call.device())?, call.pointer("workspace")?);
    let (operation, [a_layout, b_layout, c_layout]) = (
        operation.raw,
        [&a_layout, &b_layout, &c_layout].map(|it| it.raw),
    );
    let (mut best, mut found) = (Heuristic::default(), 0);
    // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
    let status = unsafe {
        (api.cublasLtMatmulAlgoGetHeuristic)(
            handle,
            operation,
            b_layout,
            a_layout,
            c_layout,
            c_layout,
            preference.raw,
            1,
            &mut best,
            &mut found,
        )
    };
    let failed = |cause: Error| {
        Error::caused_by(
            cause.kind(),
            format_args!("{p:?} of {factors:?} failed"),
            cause,
        )
    };
    api.check(status, "choosing an algorithm").map_err(failed)?;
    if found == 0 {
        return Err(failed(Error::new(
            ErrorKind::Unsupported,
            "cuBLASLt has no algorithm for it",
        )));
    }
    // SAFETY: the layouts lie inside the buffers, as the caller promises. The scalars have the type
    // that the operation names, and the algorithm was chosen for this workspace and these alignments.
    let status = unsafe {
        (api.cublasLtMatmul)(
            handle,
            operation,
            alpha,
            b,
            b_layout,
            a,
            a_layout,
            beta,
            c,
            c_layout,
            c,
            c_layout,
            &best.algorithm,
            workspace,
            WORKSPACE,
            call.stream(),
        )
    };
    api.check(status, "multiplying").map_err(failed)
}
