//! The layers, forward and backward. Each queues kernels on a stream and returns at once.
//!
//! An activation is a matrix with a row for each token, and both its sizes are multiples of 4. `dx` is
//! the loss's gradient by `x`. Results come from the device's pool, so allocating them costs next to
//! nothing.

use gpulane::ops::{self, Gradients, Heads, HeadsMut, Input, Matmul, Matrix, MatrixMut, Output};
use gpulane::{AsSliceMut, Buffer, Grid, Result, Slice, SliceMut, Stream, range};

use super::kernels::{Real, kernel};
use super::tensors::Shape;

/// The lanes of a layer norm's row, and so the rows of its workgroup.
const NORM_LANES: usize = 16;

/// Adds up the arrays of `total`'s length that `parts` is made of.
pub fn sum_parts(s: &Stream, parts: &Buffer<f32>, mut total: impl Output<f32>) -> Result<()> {
    range!();
    let total = total.as_slice_mut();
    let lanes = if parts.len() / total.len() > 64 {
        64
    } else {
        4
    };
    s.launch(
        kernel!(f32, "sum_parts" in "sum.wgsl", lanes),
        Grid::threads(total.len() / 4),
        (parts, total),
    )
}

/// The gradient of a linear layer's output. The kernel that makes it also takes the first step of
/// summing its columns, which gives the bias's gradient.
pub struct Gradient<T> {
    pub values: Buffer<T>,
    column_parts: Buffer<f32>,
}

/// Room for the parts of the sums of `width` columns, and a grid with a thread for each vector of it.
fn column_parts(s: &Stream, numbers: usize, width: usize) -> Result<(Buffer<f32>, Grid)> {
    let count = (numbers / width).div_ceil(32);
    Ok((s.empty(count * width)?, Grid::threads_2d(width / 4, count)))
}

pub fn embed(
    s: &Stream,
    width: usize,
    tokens: Slice<u32>,
    table: Slice<f32>,
    places: Slice<f32>,
) -> Result<Buffer<f32>> {
    range!();
    let mut x = s.empty(tokens.len() * width)?.named("residual");
    s.launch(
        kernel!(f32, "embed" in "embedding.wgsl"),
        Grid::threads(x.len() / 4),
        (width as u32 / 4, tokens, table, places, &mut x),
    )?;
    Ok(x)
}

/// Adds to `d_table`. `order` lists the rows by their tokens.
pub fn embed_backward(
    s: &Stream,
    [tokens, order]: [Slice<u32>; 2],
    mut dx: Buffer<f32>,
    d_table: SliceMut<f32>,
    d_places: SliceMut<f32>,
) -> Result<()> {
    range!();
    sum_parts(s, &dx, d_places)?;
    let vectors = dx.len() / tokens.len() / 4;
    let (grid, vectors) = (Grid::threads_2d(vectors, tokens.len()), vectors as u32);
    s.launch(
        kernel!(f32, "embed_pieces" in "embedding.wgsl"),
        grid,
        (vectors, tokens, order, &mut dx),
    )?;
    s.launch(
        kernel!(f32, "embed_backward" in "embedding.wgsl"),
        grid,
        (vectors, tokens, order, &mut dx, d_table),
    )
}

/// A layer norm's result, and what its backward pass needs.
pub struct Norm<T> {
    pub y: Buffer<T>,
    normal: Buffer<T>,
    scale: Buffer<f32>,
}

pub fn layer_norm<T: Real>(s: &Stream, x: &Buffer<f32>, weights: Slice<f32>) -> Result<Norm<T>> {
    range!();
    let rows = x.len() / (weights.len() / 2);
    let (mut y, mut normal, mut scale) = (s.empty(x.len())?, s.empty(x.len())?, s.empty(rows)?);
    s.launch(
        kernel!(T, "layer_norm" in "layer_norm.wgsl", NORM_LANES),
        Grid::threads_2d(1, rows),
        (weights, x, &mut y, &mut normal, &mut scale),
    )?;
    Ok(Norm { y, normal, scale })
}

/// Adds to the residual's gradient `dx`, and gives that for the layer that added to the residual last.
pub fn layer_norm_backward<T: Real>(
    s: &Stream,
    norm: Norm<T>,
    weights: Slice<f32>,
    dy: Buffer<T>,
    d_weights: SliceMut<f32>,
    dx: &mut Buffer<f32>,
) -> Result<Gradient<T>> {
    range!();
    let Norm {
        y: mut values,
        normal,
        scale,
    } = norm;
    let mut weights_parts = s.empty(scale.len().div_ceil(NORM_LANES) * weights.len())?;
    let mut column_parts = s.empty(weights_parts.len() / 2)?;
    s.launch(
        kernel!(T, "layer_norm_backward" in "layer_norm.wgsl", NORM_LANES),
        Grid::threads_2d(1, scale.len()),
        (
            weights,
            &normal,
            &scale,
            &dy,
            dx,
            &mut values,
            &mut column_parts,
            &mut weights_parts,
        ),
    )?;
    sum_parts(s, &weights_parts, d_weights)?;
    Ok(Gradient {
        values,
        column_parts,
    })
}

/// The matrix of `width` columns that `data` holds.
pub fn matrix<T: Real, S: Input<T>>(data: S, width: usize) -> Matrix<S> {
    let rows = data.as_slice().len() / width;
    Matrix::new(data, rows, width)
}

pub fn matrix_mut<T: Real, S: Output<T>>(data: S, width: usize) -> MatrixMut<S> {
    let rows = data.as_slice().len() / width;
    MatrixMut::new(data, rows, width)
}

/// As in GPT-2's checkpoints, the weights have a row for each input.
pub struct Linear<'a, T> {
    pub weights: Slice<'a, T>,
    pub bias: Slice<'a, T>,
    pub exact_bias: Slice<'a, f32>,
}

impl<T: Real> Linear<'_, T> {
    /// How many inputs and outputs it has.
    fn sizes(&self) -> (usize, usize) {
        (self.weights.len() / self.bias.len(), self.bias.len())
    }

    pub fn forward(&self, s: &Stream, x: &Buffer<T>) -> Result<Buffer<T>> {
        range!("linear");
        let (inputs, outputs) = self.sizes();
        let mut y = s.empty(x.len() / inputs * outputs)?;
        let (x, weights) = (matrix(x, inputs), matrix(self.weights, outputs));
        Matmul::new()
            .bias(&self.bias)
            .run(s, x, weights, matrix_mut(&mut y, outputs))?;
        Ok(y)
    }

    /// Adds the result to the residual, which stays in `f32`.
    pub fn forward_onto(
        &self,
        s: &Stream,
        x: &Buffer<T>,
        residual: &mut Buffer<f32>,
    ) -> Result<()> {
        range!("linear");
        let (inputs, outputs) = self.sizes();
        let (x, weights) = (matrix(x, inputs), matrix(self.weights, outputs));
        Matmul::new().beta(1.0).bias(&self.exact_bias).run(
            s,
            x,
            weights,
            matrix_mut(residual, outputs),
        )
    }

    /// Gives `dx`.
    pub fn backward(
        &self,
        s: &Stream,
        x: &Buffer<T>,
        dy: Gradient<T>,
        [d_weights, d_bias]: [SliceMut<f32>; 2],
    ) -> Result<Buffer<T>> {
        range!("linear_backward");
        let (inputs, outputs) = self.sizes();
        sum_parts(s, &dy.column_parts, d_bias)?;
        let (dy, mut dx) = (matrix(&dy.values, outputs), s.empty(x.len())?);
        ops::matmul(s, matrix(x, inputs).t(), dy, matrix_mut(d_weights, outputs))?;
        ops::matmul(
            s,
            dy,
            matrix(self.weights, outputs).t(),
            matrix_mut(&mut dx, inputs),
        )?;
        Ok(dx)
    }
}

/// Causal self-attention's result, and what its backward pass needs.
pub struct Attention<T> {
    pub y: Buffer<T>,
    qkv: Buffer<T>,
    log_sums: Buffer<f32>,
    heads: [usize; 4],
}

pub fn attention<T: Real>(s: &Stream, shape: Shape, qkv: Buffer<T>) -> Result<Attention<T>> {
    range!();
    let rows = qkv.len() / (3 * shape.width);
    let heads = [
        rows / shape.context,
        shape.context,
        shape.heads,
        shape.width / shape.heads,
    ];
    let (mut y, mut log_sums) = (s.empty(rows * shape.width)?, s.empty(rows * shape.heads)?);
    let causal = ops::Attention::new().causal(true);
    causal.forward(
        s,
        Heads::packed(&qkv, heads),
        HeadsMut::new(&mut y, heads),
        &mut log_sums,
    )?;
    Ok(Attention {
        y,
        qkv,
        log_sums,
        heads,
    })
}

/// Gives the gradient of `qkv`.
pub fn attention_backward<T: Real>(
    s: &Stream,
    kept: Attention<T>,
    dy: Buffer<T>,
) -> Result<Gradient<T>> {
    range!();
    let Attention {
        y,
        qkv,
        log_sums,
        heads,
    } = kept;
    let (mut values, causal) = (s.empty(qkv.len())?, ops::Attention::new().causal(true));
    let (y, dy, gradients) = (
        Heads::new(&y, heads),
        Heads::new(&dy, heads),
        Gradients::Packed(values.as_slice_mut()),
    );
    causal.backward(s, Heads::packed(&qkv, heads), y, &log_sums, dy, gradients)?;
    let (mut column_parts, grid) = column_parts(s, values.len(), 3 * heads[2] * heads[3])?;
    s.launch(
        kernel!(T, "column_parts" in "sum.wgsl"),
        grid,
        (&values, &mut column_parts),
    )?;
    Ok(Gradient {
        values,
        column_parts,
    })
}

pub fn gelu<T: Real>(s: &Stream, x: &Buffer<T>) -> Result<Buffer<T>> {
    range!();
    let mut y = s.empty(x.len())?;
    s.launch(
        kernel!(T, "gelu" in "gelu.wgsl"),
        Grid::threads(x.len() / 16),
        (x, &mut y),
    )?;
    Ok(y)
}

/// Turns `values` from `dy` into `dx`.
pub fn gelu_backward<T: Real>(
    s: &Stream,
    width: usize,
    x: Buffer<T>,
    mut values: Buffer<T>,
) -> Result<Gradient<T>> {
    range!();
    let (mut column_parts, grid) = column_parts(s, x.len(), width)?;
    s.launch(
        kernel!(T, "gelu_backward" in "gelu.wgsl"),
        grid,
        (&x, &mut values, &mut column_parts),
    )?;
    Ok(Gradient {
        values,
        column_parts,
    })
}

/// Leaves the tokens' losses, each times `share`, in `loss` as a few partial sums. Turns the logits
/// into their gradient.
pub fn cross_entropy<T: Real>(
    s: &Stream,
    vocabulary: usize,
    mut logits: Buffer<T>,
    targets: Slice<u32>,
    share: f32,
    loss: &mut Buffer<f32>,
) -> Result<Buffer<T>> {
    range!();
    // A row is read twice. With many lanes to each, few rows are in work at once and they stay cached.
    let limits = &s.device().info().limits;
    let most = limits.group_threads.min(limits.group_size[0]).min(1024);
    let lanes = (vocabulary / 32).next_power_of_two().min(1 << most.ilog2());
    let mut losses = s.empty::<f32>(targets.len())?;
    s.launch(
        kernel!(T, "cross_entropy" in "cross_entropy.wgsl", lanes),
        Grid::threads_2d(1, losses.len()),
        (share, vocabulary as u32, targets, &mut logits, &mut losses),
    )?;
    sum_parts(s, &losses, loss)?;
    Ok(logits)
}
