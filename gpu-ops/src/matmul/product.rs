//! A product whose shapes have been checked, in the one form that every implementation takes.

use bytemuck::{Pod, Zeroable};
use gpu_core::{NativeKernel, Scalar, Slice, SliceMut, Workload};

use crate::Float;
use crate::layout::Layout;

/// `c = alpha × a × b + beta × c + bias`, or GELU of that.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Product {
    pub alpha: f64,
    pub beta: f64,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// The strides from one matrix, row and column to the next. The rows or the columns of each
    /// factor are contiguous, and the rows of `c` are.
    pub a: [usize; 3],
    pub b: [usize; 3],
    pub c: [usize; 3],
    /// One of these is 1 if there is a bias, and the rest are 0.
    pub bias: [usize; 3],
    /// 1 if the factors may be rounded to TF32.
    pub tf32: u32,
    /// 1 if the results go through GELU.
    pub gelu: u32,
}

impl Scalar for Product {}

/// A batch of matrices as it lies in memory: the second axis steps by the pitch, and the last by 1.
pub(super) struct Stored {
    pub layout: Layout<3>,
    /// Whether the product sees the transposes.
    pub transposed: bool,
}

impl Product {
    /// `a`, `b` and `c`.
    pub fn stored(&self) -> [Stored; 3] {
        let stored = |rows: usize, columns: usize, [matrix, row, column]: [usize; 3]| {
            let transposed = column != 1;
            let (lines, length, pitch) = match transposed {
                true => (columns, rows, column),
                false => (rows, columns, row),
            };
            let layout = Layout {
                sizes: [self.batch, lines, length],
                // The transpose of a column is one row, with a stride of 1 to the next.
                strides: [matrix, pitch.max(length), 1],
                start: 0,
            };
            Stored { layout, transposed }
        };
        [
            stored(self.rows, self.depth, self.a),
            stored(self.depth, self.columns, self.b),
            stored(self.rows, self.columns, self.c),
        ]
    }

    pub fn workload<T, U>(&self) -> Workload {
        let [a, b, c] = self.stored().map(|Stored { mut layout, .. }| {
            if layout.strides[0] == 0 {
                layout.sizes[0] = 1;
            }
            layout.count()
        });
        let passes = if self.beta == 0.0 { 1.0 } else { 2.0 };
        let bytes = (a + b) * size_of::<T>() as f64 + passes * c * size_of::<U>() as f64;
        Workload::new((2.0 * c * self.depth as f64) as u64, bytes as u64)
    }
}

/// A [`Product`] and its memory. Each slice ends with the last element that its strides reach, no two
/// elements of `c` share a place, and `c` is not empty.
pub(super) struct Operands<'a, T: Float, U: Float> {
    pub product: Product,
    pub a: Slice<'a, T>,
    pub b: Slice<'a, T>,
    /// Empty if there is none.
    pub bias: Slice<'a, U>,
    pub c: SliceMut<'a, U>,
}

/// Declares the fields of [`Operands`] as a kernel's parameters.
pub(super) fn with_operands<T: Float, U: Float>(kernel: NativeKernel) -> NativeKernel {
    let factors = kernel
        .value::<Product>("product")
        .reads::<T>("a")
        .reads::<T>("b");
    factors.reads::<U>("bias").writes::<U>("c")
}
