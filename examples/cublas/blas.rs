//! A safe matrix product, from cudarc's cuBLAS bindings and `Stream::external`.

use cudarc::cublas::result::{create_handle, destroy_handle, set_stream, sgemm};
use cudarc::cublas::sys::{cublasHandle_t, cublasOperation_t::CUBLAS_OP_N, is_culib_present};
use gpulane::{Buffer, Error, ErrorKind, Result, Stream};

/// cuBLAS on one stream.
pub struct Blas {
    handle: cublasHandle_t,
    stream: Stream,
}

impl Blas {
    pub fn new(stream: &Stream) -> Result<Self> {
        // SAFETY: this only loads NVIDIA's library. Without it, cudarc's next call would panic.
        if !unsafe { is_culib_present() } {
            let help = "cuBLAS was not found; install it, and put its folder in LD_LIBRARY_PATH";
            return Err(Error::new(ErrorKind::Unavailable, help));
        }
        // SAFETY: nothing of gpulane's is touched. cuBLAS takes the device from the current context.
        let handle = unsafe { stream.external((), |_| create_handle().map_err(Error::other)) }?;
        let stream = stream.clone();
        Ok(Self { handle, stream })
    }

    /// `c = a × b`, for row-major matrices of `m × k`, `k × n` and `m × n` elements.
    #[track_caller]
    pub fn multiply(
        &mut self,
        a: &Buffer<f32>,
        b: &Buffer<f32>,
        c: &mut Buffer<f32>,
        [m, k, n]: [usize; 3],
    ) -> Result<()> {
        let lengths = [a.len(), b.len(), c.len()].map(Some);
        let fits = lengths == [m.checked_mul(k), k.checked_mul(n), m.checked_mul(n)];
        let (true, [Ok(m), Ok(k), Ok(n)]) = (fits, [m, k, n].map(i32::try_from)) else {
            let text = format!("the buffers are not those of a {m} × {k} by {k} × {n} product");
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        };
        let (handle, plain) = (self.handle, CUBLAS_OP_N);
        // SAFETY: cuBLAS queues on this stream alone. With these sizes it reads only `a` and `b`, and
        // writes only `c`.
        unsafe {
            self.stream.external((a, b, c), |raw| {
                set_stream(handle, raw.stream()?.cast()).map_err(Error::other)?;
                let (a, b, c) = (raw.pointer(0)?, raw.pointer(1)?, raw.pointer(2)?);
                // cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ × aᵀ.
                sgemm(handle, plain, plain, n, m, k, &1.0, b, n, a, k, &0.0, c, n)
                    .map_err(Error::other)
            })
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once, and cuBLAS first waits for its work.
        let _ = unsafe {
            self.stream
                .external((), |_| destroy_handle(self.handle).map_err(Error::other))
        };
    }
}
