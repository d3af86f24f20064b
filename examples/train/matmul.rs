//! Matrix products: which matrices a buffer holds, and how the work is cut up.

use std::sync::OnceLock;

use gpulane::bytemuck::{Pod, Zeroable};
use gpulane::{Grid, Kernel, Result, Scalar, Stream, Workload, range};

use super::layers::{Floats, FloatsMut, sum_parts};

/// Enough workgroups to fill a large GPU twice over.
const WORKGROUPS: usize = 1024;

/// A shorter part of a product's depth is not worth the sum that follows it.
const PART_DEPTH: usize = 256;

/// A stack of matrices within a buffer, one for each head of each sequence. Rows are contiguous,
/// and every size is a multiple of 4.
#[derive(Clone, Copy, Debug)]
pub struct View {
    rows: usize,
    columns: usize,
    sequences: usize,
    heads: usize,
    /// The start, then the steps to the next row, head and sequence.
    strides: [usize; 4],
    transposed: bool,
    causal: bool,
}

impl View {
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self::stack(1, 1, rows, columns)
    }

    /// The tensor `[sequences, heads, rows, columns]`.
    pub fn stack(sequences: usize, heads: usize, rows: usize, columns: usize) -> Self {
        Self {
            rows,
            columns,
            sequences,
            heads,
            strides: [0, columns, rows * columns, heads * rows * columns],
            transposed: false,
            causal: false,
        }
    }

    /// `N` stacks of this shape in the tensor `[sequences, rows, N, heads, columns]`. That is how a
    /// linear layer leaves queries, keys and values, so attention needs no copy of them.
    pub fn interleaved<const N: usize>(self) -> [Self; N] {
        let width = self.heads * self.columns;
        std::array::from_fn(|n| Self {
            strides: [n * width, N * width, self.columns, self.rows * N * width],
            ..self
        })
    }

    /// Says that only the lower triangle matters. A product skips the tiles above it: in a first
    /// factor they must be zero, and in a result they stay unwritten.
    pub fn causal(self) -> Self {
        Self {
            causal: true,
            ..self
        }
    }

    /// How many numbers the matrices have together.
    pub fn numbers(self) -> usize {
        self.sequences * self.heads * self.rows * self.columns
    }

    /// The transpose, of a factor.
    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            transposed: !self.transposed,
            ..self
        }
    }
}

/// The side of the square of results that one workgroup computes.
#[derive(Clone, Copy, Debug)]
pub enum Tile {
    Small = 32,
    Large = 64,
}

impl Tile {
    fn side(self) -> usize {
        self as usize
    }

    fn count(self, out: View) -> usize {
        let along = |length: usize| length.div_ceil(self.side());
        along(out.rows) * along(out.columns) * out.heads * out.sequences
    }

    fn kernel(self, a: View, b: View) -> Result<Kernel> {
        static KERNELS: [OnceLock<Result<Kernel>>; 8] = [const { OnceLock::new() }; 8];
        let blocks = self.side() / 32;
        let overrides = [
            ("BLOCKS", blocks as f64),
            ("A_TRANSPOSED", a.transposed.into()),
            ("B_TRANSPOSED", b.transposed.into()),
        ];
        let compile =
            || Kernel::wgsl_with(include_str!("kernels/matmul.wgsl"), "matmul", &overrides);
        let variant = 4 * (blocks - 1) + 2 * usize::from(a.transposed) + usize::from(b.transposed);
        KERNELS[variant].get_or_init(compile).clone()
    }
}

/// The kernel's struct of this name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    strides: [[u32; 4]; 3],
    sizes: [u32; 3],
    heads: u32,
    parts: u32,
    add: u32,
    causal: [u32; 2],
}

impl Scalar for Product {}

/// How to run a product. Each plan gives the same result, but for rounding.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub tile: Tile,
    /// Cuts the depth, and leaves this many results to be summed. It takes a single matrix.
    pub parts: usize,
    /// Adds to the result's buffer.
    pub add: bool,
}

impl Plan {
    /// A large tile loads less for each result, but there must be enough of them to go round.
    fn new(out: View, most_parts: usize) -> Self {
        let fits = out.rows.min(out.columns) >= Tile::Large.side();
        let tile = match fits && Tile::Large.count(out) * most_parts >= WORKGROUPS / 8 {
            true => Tile::Large,
            false => Tile::Small,
        };
        let parts = (WORKGROUPS / tile.count(out)).clamp(1, most_parts);
        Self {
            tile,
            parts,
            add: false,
        }
    }

    pub fn launch(
        self,
        s: &Stream,
        (a, a_view): (&impl Floats, View),
        (b, b_view): (&impl Floats, View),
        (out, view): (&mut impl FloatsMut, View),
    ) -> Result<()> {
        let sizes = [view.rows, view.columns, a_view.columns];
        assert_eq!(sizes, [a_view.rows, b_view.columns, b_view.rows]);
        let in_fours = |length: usize| (length / 4) as u32;
        let product = Product {
            strides: [a_view, b_view, view].map(|view| view.strides.map(in_fours)),
            sizes: sizes.map(in_fours),
            heads: view.heads as u32,
            parts: self.parts as u32,
            add: self.add.into(),
            causal: [a_view.causal.into(), view.causal.into()],
        };
        let [x, y] = [view.columns, view.rows].map(|length| length.div_ceil(self.tile.side()));
        let z = view.sequences * view.heads * self.parts;
        let kernel = self.tile.kernel(a_view, b_view)?;
        let grid = Grid::groups([x, y, z].map(|groups| groups as u32));
        let arguments = (product, a.as_slice(), b.as_slice(), out.as_slice_mut());

        // With this a profile shows the product's FLOP/s, also where there are no hardware counters.
        let triangular = a_view.causal || view.causal;
        let flops = 2 * view.numbers() * a_view.columns / if triangular { 2 } else { 1 };
        let bytes = 4 * (a_view.numbers() + b_view.numbers() + view.numbers());
        Workload::new(flops as u64, bytes as u64).declare(|| s.launch(&kernel, grid, arguments))
    }
}

/// `out = a × b`
pub fn matmul(
    s: &Stream,
    a: (&impl Floats, View),
    b: (&impl Floats, View),
    out: (&mut impl FloatsMut, View),
) -> Result<()> {
    range!();
    Plan::new(out.1, 1).launch(s, a, b, out)
}

/// `out += a × b`
pub fn matmul_add(
    s: &Stream,
    a: (&impl Floats, View),
    b: (&impl Floats, View),
    out: (&mut impl FloatsMut, View),
) -> Result<()> {
    range!();
    let mut plan = Plan::new(out.1, 1);
    plan.add = true;
    plan.launch(s, a, b, out)
}

/// `out = a × b`, for a weight's gradient. That has few tiles and a depth of every token in the
/// batch, so several workgroups share each tile.
pub fn matmul_deep(
    s: &Stream,
    a: (&impl Floats, View),
    b: (&impl Floats, View),
    out: &mut impl FloatsMut,
) -> Result<()> {
    range!();
    let view = View::matrix(a.1.rows, b.1.columns);
    let plan = Plan::new(view, a.1.columns.div_ceil(PART_DEPTH));
    if plan.parts == 1 {
        return plan.launch(s, a, b, (out, view));
    }
    let mut results = s.empty::<f32>(plan.parts * view.numbers())?;
    plan.launch(s, a, b, (&mut results, view))?;
    sum_parts(s, &results, out)
}
