//! cuBLASLt as a careful user calls it: the descriptors and the algorithm are made once.

use std::ffi::c_void;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::cublasComputeType_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use cudarc::cublaslt::sys::cudaDataType::*;
use cudarc::cublaslt::sys::{self, cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS};
use gpulane::ops::Float;
use gpulane::{Buffer, Error, NumberType, Stream};

use crate::{Outcome, Product};

const WORKSPACE: usize = 32 << 20;

/// Its objects are never destroyed, since the benchmark makes only a few.
pub struct Direct<'a, T, U: Float> {
    inputs: (&'a Buffer<T>, &'a Buffer<T>, &'a Buffer<U>),
    workspace: Buffer<u8>,
    alpha_beta: [U::Sum; 2],
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

fn data_type<T: Float>() -> sys::cudaDataType {
    match T::TYPE {
        NumberType::F16 => CUDA_R_16F,
        NumberType::Bf16 => CUDA_R_16BF,
        NumberType::F32 => CUDA_R_32F,
        _ => CUDA_R_64F,
    }
}

fn address<V>(value: &V) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

impl<'a, T: Float, U: Float> Direct<'a, T, U> {
    pub fn new(
        s: &Stream,
        product: Product,
        a: &'a Buffer<T>,
        b: &'a Buffer<T>,
        bias: &'a Buffer<U>,
    ) -> Outcome<Self> {
        let Product {
            sizes: [rows, columns, depth],
            transposed,
            ..
        } = product;
        let compute = match (T::TYPE, product.tf32) {
            (NumberType::F64, _) => CUBLAS_COMPUTE_64F,
            (_, true) => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        // It is column-major, so it computes cᵀ = bᵀ × aᵀ.
        let layout = |element, rows: usize, columns: usize, transposed| {
            let (length, lines) = if transposed {
                (rows, columns)
            } else {
                (columns, rows)
            };
            lt::create_matrix_layout(element, length as u64, lines as u64, length as i64)
        };
        let workspace = s.empty(WORKSPACE)?;
        let plan = |bias_pointer: *mut U| -> Result<_, lt::CublasError> {
            let layouts @ [a_layout, b_layout, c_layout] = [
                layout(data_type::<T>(), rows, depth, transposed[0])?,
                layout(data_type::<T>(), depth, columns, transposed[1])?,
                layout(data_type::<U>(), rows, columns, false)?,
            ];
            let (handle, preference) = (lt::create_handle()?, lt::create_matmul_pref()?);
            let operation = lt::create_matmul_desc(compute, data_type::<U::Sum>())?;
            // SAFETY: the objects are alive, and each value has its attribute's type and size.
            let best = unsafe {
                let set = |attribute, value, bytes| {
                    lt::set_matmul_desc_attribute(operation, attribute, value, bytes)
                };
                set(
                    CUBLASLT_MATMUL_DESC_TRANSA,
                    address(&i32::from(transposed[1])),
                    4,
                )?;
                set(
                    CUBLASLT_MATMUL_DESC_TRANSB,
                    address(&i32::from(transposed[0])),
                    4,
                )?;
                if product.bias {
                    set(
                        CUBLASLT_MATMUL_DESC_EPILOGUE,
                        address(&CUBLASLT_EPILOGUE_BIAS),
                        4,
                    )?;
                    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(&bias_pointer), 8)?;
                }
                lt::set_matmul_pref_attribute(
                    preference,
                    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                    address(&WORKSPACE),
                    8,
                )?;
                lt::get_matmul_algo_heuristic(
                    handle, operation, b_layout, a_layout, c_layout, c_layout, preference,
                )?
            };
            let alpha_beta = [1.0, product.add.into()].map(U::Sum::from_f64);
            Ok(Self {
                inputs: (a, b, bias),
                workspace,
                alpha_beta,
                handle,
                operation,
                layouts,
                algorithm: best.algo,
            })
        };
        // SAFETY: it queues nothing. The bias's address is used only by `run`, which declares the bias.
        Ok(unsafe { s.external((bias,), |raw| plan(raw.pointer(0)?).map_err(Error::other)) }?)
    }

    pub fn run(&mut self, s: &Stream, c: &mut Buffer<U>, calls: usize) -> Outcome {
        let Self {
            inputs: (a, b, bias),
            handle,
            operation,
            layouts: [a_layout, b_layout, c_layout],
            algorithm,
            ..
        } = *self;
        let [alpha, beta] = self.alpha_beta.each_ref().map(address);
        // SAFETY: the layouts are those of these buffers, and the work goes on the given stream.
        let queued = unsafe {
            s.external((a, b, c, &mut self.workspace, bias), |raw| {
                let (a, b) = (raw.pointer::<T>(0)?.cast(), raw.pointer::<T>(1)?.cast());
                let (c, workspace) = (raw.pointer::<U>(2)?.cast(), raw.pointer::<u8>(3)?.cast());
                let stream = raw.stream()?.cast();
                (0..calls)
                    .try_for_each(|_| {
                        lt::matmul(
                            handle, operation, alpha, beta, b, b_layout, a, a_layout, c, c_layout,
                            c, c_layout, &algorithm, workspace, WORKSPACE, stream,
                        )
                    })
                    .map_err(Error::other)
            })
        };
        Ok(queued?)
    }
}
