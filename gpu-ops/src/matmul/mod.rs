//! Matrix products: the checks, and the choice of who computes them.

mod cooperative;
#[cfg(feature = "cuda")]
mod cublaslt;
mod host;
mod matrix;
mod portable;
mod product;

use gpu_core::{Result, Slice, SliceMut, Stream};
pub use matrix::{Matrix, MatrixMut};
use matrix::{Shape, transpose};
use product::{Operands, Product};

use crate::layout::{check_device, misfit};
use crate::{Factor, Float, Input, Output};

/// `c = a × b`. [`Matmul`] has the general form, and says how it is computed.
///
/// # Errors
///
/// As for [`Matmul::run`].
#[track_caller]
pub fn matmul<T: Factor<U>, U: Float>(
    stream: &Stream,
    a: Matrix<impl Input<T>>,
    b: Matrix<impl Input<T>>,
    c: MatrixMut<impl Output<U>>,
) -> Result<()> {
    Matmul::new().run(stream, a, b, c)
}

/// `c = alpha × a × b + beta × c + bias`, with results of the type `U`.
///
/// Sums are kept in `f32`, or in `f64` for `f64`. CUDA devices use cuBLASLt if it is installed, the
/// simulator computes on the host, and all others run a WGSL kernel, on cooperative matrices for `f16`.
///
/// ```
/// # use gpu_ops::{Matmul, Matrix, MatrixMut};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let (x, weights) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[1.0f32, 0.0, 3.0, 4.0])?);
/// let (bias, mut y) = (stream.upload(&[0.5f32, 0.0])?, stream.upload(&[100.0f32, 200.0])?);
/// let (x, weights) = (Matrix::new(&x, 1, 2), Matrix::new(&weights, 2, 2));
/// Matmul::new().beta(1.0).bias(&bias).run(&stream, x, weights, MatrixMut::new(&mut y, 1, 2))?;
/// assert_eq!(stream.download(&y)?.wait()?, [107.5, 208.0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "it does nothing until `run` is called"]
pub struct Matmul<'a, U> {
    alpha: f64,
    beta: f64,
    bias: Option<Slice<'a, U>>,
    tf32: bool,
    gelu: bool,
}

impl<U: Float> Default for Matmul<'_, U> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, U: Float> Matmul<'a, U> {
    /// The plain product: `alpha` is 1, `beta` is 0, and there is no bias.
    pub fn new() -> Self {
        Self {
            alpha: 1.0,
            beta: 0.0,
            bias: None,
            tf32: false,
            gelu: false,
        }
    }

    /// Scales the product. With 0, the factors are not read.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Scales what `c` holds. With 0, that is not read, so it may be unwritten.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Adds `bias`, which has an element for each column, to every row.
    pub fn bias(self, bias: &'a impl Input<U>) -> Self {
        let bias = Some(bias.as_slice());
        Self { bias, ..self }
    }

    /// Lets a device round `f32` factors to the 11 significant bits of TF32, to use its tensor cores.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Passes each result through GELU, in its form with `tanh`. That mostly takes no launch of its own.
    pub fn gelu(self, gelu: bool) -> Self {
        Self { gelu, ..self }
    }

    /// Queues the product. A factor that is one matrix serves every matrix of a batch.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the shapes do not fit each other or their slices, and `Unsupported` if the
    /// device lacks the element type.
    #[track_caller]
    pub fn run<T: Factor<U>>(
        self,
        stream: &Stream,
        a: Matrix<impl Input<T>>,
        b: Matrix<impl Input<T>>,
        mut c: MatrixMut<impl Output<U>>,
    ) -> Result<()> {
        let (factors, shapes) = (
            [a.data.as_slice(), b.data.as_slice()],
            [a.shape, b.shape, c.shape],
        );
        self.queue(stream, factors, c.data.as_slice_mut(), shapes)
    }

    #[track_caller]
    fn queue<T: Float>(
        self,
        stream: &Stream,
        [mut a, mut b]: [Slice<'_, T>; 2],
        c: SliceMut<'_, U>,
        shapes @ [a_shape, b_shape, c_shape]: [Shape; 3],
    ) -> Result<()> {
        let Checked {
            product,
            spans,
            swapped,
        } = self
            .check(shapes, [a.len(), b.len(), c.len()])
            .map_err(|why| {
                misfit(
                    format_args!("multiply a ({a_shape}) by b ({b_shape}) into c ({c_shape})"),
                    why,
                )
            })?;
        let devices = [("a", a.device()), ("b", b.device()), ("c", c.device())];
        for (name, device) in devices
            .into_iter()
            .chain(self.bias.map(|it| ("bias", it.device())))
        {
            check_device(stream.device(), name, device)?;
        }
        (a, b) = (a.slice(..spans[0])?, b.slice(..spans[1])?);
        let c = c.into_part(..spans[2])?;
        if c.is_empty() {
            return Ok(());
        }
        if swapped {
            (a, b) = (b, a);
        }
        let no_bias;
        let bias = match self.bias {
            Some(bias) => bias,
            None => {
                no_bias = stream.empty(0)?;
                no_bias.slice(..)?
            }
        };
        let operands = Operands {
            product,
            a,
            b,
            bias,
            c,
        };

        if host::takes(stream.device()) {
            return host::run(stream, operands);
        }
        #[cfg(feature = "cuda")]
        if cublaslt::takes::<T>(stream.device(), &product) {
            return cublaslt::run(stream, operands);
        }
        portable::run(stream, operands)
    }

    fn check(&self, [a, b, c]: [Shape; 3], lens: [usize; 3]) -> Result<Checked, String> {
        let (mut a, mut b, mut c) = (a.layout("a")?, b.layout("b")?, c.layout("c")?);
        let ([_, rows, depth], [_, b_rows, columns], batch) = (a.sizes, b.sizes, c.sizes[0]);
        if depth != b_rows {
            return Err(format!("a has {depth} columns, but b has {b_rows} rows"));
        }
        if c.sizes[1..] != [rows, columns] {
            return Err(format!("the product is {rows} × {columns}"));
        }
        for matrices in [&mut a, &mut b, &mut c] {
            match matrices.sizes[0] {
                1 => matrices.strides[0] = 0,
                count if count == batch => {}
                _ => return Err("a factor must be one matrix, or as many as c".into()),
            }
        }
        if let Some(len) = self
            .bias
            .map(|bias| bias.len())
            .filter(|&len| len != columns)
        {
            return Err(format!(
                "the bias has {len} elements, not one for each column"
            ));
        }
        let spans = [
            a.span("a", lens[0])?,
            b.span("b", lens[1])?,
            c.span_to_write("c", lens[2])?,
        ];

        let mut bias = [0, 0, usize::from(self.bias.is_some())];
        let swapped = c.strides[2] != 1;
        if swapped {
            (a, b, c) = (transpose(b), transpose(a), transpose(c));
            bias.swap(1, 2);
        }
        let product = Product {
            alpha: self.alpha,
            beta: self.beta,
            batch,
            rows: c.sizes[1],
            columns: c.sizes[2],
            depth: if self.alpha == 0.0 { 0 } else { depth },
            a: a.strides,
            b: b.strides,
            c: c.strides,
            bias,
            tf32: self.tf32.into(),
            gelu: self.gelu.into(),
        };
        Ok(Checked {
            product,
            spans,
            swapped,
        })
    }
}

struct Checked {
    product: Product,
    /// How many elements `a`, `b` and `c` span, as they were given.
    spans: [usize; 3],
    /// Whether `c` was given transposed, so that the product is `cᵀ = bᵀ × aᵀ`.
    swapped: bool,
}
