//! Products in WGSL: the choice of tiles, and the launches of `matmul.wgsl`.

use bytemuck::{Pod, Zeroable};
use gpu_core::{
    AsSlice, AsSliceMut, Error, ErrorKind, Grid, Kernel, Result, Slice, SliceMut, Stream, Struct,
};

use super::cooperative::Cooperative;
use super::product::{Operands, Product};
use crate::Float;
use crate::kernels::Kernels;
use crate::layout::{Layout, MOST_INDEXED};
use crate::wgsl::{self, Tensor};

/// Enough workgroups to fill a large GPU twice over.
const WORKGROUPS: usize = 1024;

/// A shorter part of a product's depth is not worth the sum that follows it.
const PART_DEPTH: usize = 256;

/// The numbers in the slabs of a large tile.
const LARGE_SLABS: usize = 4160;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Entry {
    /// With the side of the square of results that one workgroup computes.
    Multiply(usize),
    Cooperative(Cooperative),
    Finish,
}

#[track_caller]
pub(super) fn run<T: Float, U: Float>(stream: &Stream, operands: Operands<'_, T, U>) -> Result<()> {
    let Operands {
        product,
        a,
        b,
        bias,
        ..
    } = operands;
    let Product {
        batch,
        rows,
        columns,
        depth,
        ..
    } = product;
    if depth == 0 {
        return finish(
            stream,
            product,
            stream.empty(0)?.as_slice(),
            bias,
            operands.c,
        );
    }
    check_lengths([a.len(), b.len(), operands.c.len()])?;

    // A large tile loads less for each result, but there must be enough of them to go round. Where
    // even small ones are few, several workgroups share the depth of each.
    let tiles = |side: usize| batch * rows.div_ceil(side) * columns.div_ceil(side);
    let most_parts = depth.div_ceil(PART_DEPTH);
    let large = rows.min(columns) >= 64
        && tiles(64).saturating_mul(most_parts) >= WORKGROUPS / 8
        && stream.device().info().limits.shared_bytes as usize >= LARGE_SLABS * size_of::<U::Sum>();
    let (entry, side, workgroups) = match Cooperative::of::<T>(stream.device(), &product) {
        // Its workgroups are larger, and it is so fast that the sum of the parts soon outweighs it.
        Some(shape) => (Entry::Cooperative(shape), shape.tile(), WORKGROUPS / 4),
        None if large => (Entry::Multiply(64), 64, WORKGROUPS),
        None => (Entry::Multiply(32), 32, WORKGROUPS),
    };
    let parts = (workgroups / tiles(side)).clamp(1, most_parts);
    let workload = product.workload::<T, U>();
    if parts == 1 {
        let _declared = workload.enter();
        return launch(stream, entry, 1, operands);
    }

    let (mut sums, no_bias) = (
        stream.empty::<U::Sum>(parts * batch * rows * columns)?,
        stream.empty(0)?,
    );
    let dense = Layout::dense([batch, rows, columns]).strides;
    let partial = Product {
        alpha: 1.0,
        beta: 0.0,
        c: dense,
        bias: [0; 3],
        gelu: 0,
        ..product
    };
    let partial = Operands {
        product: partial,
        a,
        b,
        bias: no_bias.as_slice(),
        c: sums.as_slice_mut(),
    };
    {
        let _declared = workload.enter();
        launch(stream, entry, parts, partial)?;
    }
    finish(stream, product, sums.as_slice(), bias, operands.c)
}

/// Does all of `product` but the multiplying. `sums` has the same number of dense parts for each
/// matrix, which may be none.
#[track_caller]
pub(super) fn finish<U: Float>(
    stream: &Stream,
    product: Product,
    sums: Slice<'_, U::Sum>,
    bias: Slice<'_, U>,
    c: SliceMut<'_, U>,
) -> Result<()> {
    check_lengths([c.len()])?;
    let dense = Layout::dense([product.batch, product.rows, product.columns]).strides;
    let parts = sums.len() / (product.batch * dense[0]);
    let product = Product {
        depth: product.columns,
        a: dense,
        b: dense,
        ..product
    };
    launch(
        stream,
        Entry::Finish,
        parts,
        Operands {
            product,
            a: sums,
            b: sums,
            bias,
            c,
        },
    )
}

fn check_lengths(lengths: impl IntoIterator<Item = usize>) -> Result<()> {
    if lengths.into_iter().all(|length| length <= MOST_INDEXED) {
        return Ok(());
    }
    let why = format!(
        "in WGSL a factor or a result spans at most {MOST_INDEXED} elements; multiply it in blocks"
    );
    Err(Error::new(ErrorKind::Unsupported, why))
}

/// The kernel's `Product`.
#[derive(Clone, Copy, Pod, Zeroable, Struct)]
#[gpulane(crate = "gpu_core")]
#[repr(C)]
struct Uniform {
    rows: u32,
    columns: u32,
    depth: u32,
    parts: u32,
    a: [u32; 2],
    b: [u32; 2],
    c: [u32; 2],
    bias: [u32; 2],
}

#[track_caller]
fn launch<T: Float, U: Float>(
    stream: &Stream,
    entry: Entry,
    parts: usize,
    operands: Operands<'_, T, U>,
) -> Result<()> {
    static KERNELS: Kernels<(Entry, [Tensor; 4], [bool; 4])> = Kernels::new();
    let Operands {
        product: p,
        a,
        b,
        bias,
        c,
    } = operands;
    let (stored, sizes) = (p.stored(), [p.rows, p.columns, p.depth]);
    let in_fours = stored.each_ref().map(|it| it.layout.runs_in(2, 4));
    let tensors = [
        Tensor::read::<T>("a", in_fours[0]),
        Tensor::read::<T>("b", in_fours[1]),
        Tensor::read::<U>("bias", in_fours[2] && p.bias[1] == 0),
        Tensor::written::<U>("c", in_fours[2]),
    ];
    let flags = [
        stored[0].transposed,
        stored[1].transposed,
        sizes.iter().all(|size| size % 4 == 0),
        p.gelu != 0,
    ];
    let tiles = |side: usize| {
        let groups = [
            p.columns.div_ceil(side),
            p.rows.div_ceil(side),
            p.batch * parts,
        ];
        Grid::groups(groups.map(|groups| groups as u32))
    };
    let (name, side, grid) = match entry {
        Entry::Multiply(side) => ("matmul", side, tiles(side)),
        Entry::Cooperative(shape) => ("matmul_cooperative", 32, tiles(shape.tile())),
        Entry::Finish => (
            "matmul_finish",
            32,
            Grid::threads_3d(p.columns.div_ceil(4), p.rows, p.batch),
        ),
    };
    let kernel = KERNELS.get((entry, tensors, flags), |_| {
        let overrides = [
            ("BLOCKS", (side / 32) as f64),
            ("A_TRANSPOSED", flags[0].into()),
            ("B_TRANSPOSED", flags[1].into()),
            ("WHOLE_BLOCKS", flags[2].into()),
            ("GELU", flags[3].into()),
        ];
        let more = match entry {
            Entry::Cooperative(shape) => shape.source([in_fours[0], in_fours[1]]),
            _ => String::new(),
        };
        Kernel::wgsl_with(
            &wgsl::source(&(more + include_str!("matmul.wgsl")), 2, &tensors),
            name,
            &overrides,
        )
    })?;
    let strides = stored.map(|it| [it.layout.strides[0] as u32, it.layout.strides[1] as u32]);
    let uniform = Uniform {
        rows: p.rows as u32,
        columns: p.columns as u32,
        depth: p.depth as u32,
        parts: parts as u32,
        a: strides[0],
        b: strides[1],
        c: strides[2],
        bias: [p.bias[1] as u32, p.bias[2] as u32],
    };
    let alpha_beta = [p.alpha, p.beta].map(U::Sum::from_f64);
    stream.launch(&kernel, grid, (uniform, alpha_beta, a, b, bias, c))
}
