//! The layers, forward and backward. Each queues kernels on a stream and returns at once.
//!
//! An activation is a matrix with a row for each token. `dx` is the loss's gradient by `x`.
//! Results come from the device's pool, so allocating them costs next to nothing.

use gpulane::{
    AsSlice, AsSliceMut, Buffer, DeviceMemory, Grid, Result, Slice, SliceMut, Stream, range,
};

use super::matmul::{View, matmul, matmul_add, matmul_deep};
use super::model::{BYTES, Shape};

/// A buffer of `f32`, or a slice of one.
pub trait Floats: AsSlice<Element = f32, Memory = DeviceMemory> {}
impl<T: AsSlice<Element = f32, Memory = DeviceMemory>> Floats for T {}

/// The same, to write.
pub trait FloatsMut: Floats + AsSliceMut {}
impl<T: Floats + AsSliceMut> FloatsMut for T {}

/// An entry point of the source that some files of `kernels/` make. It is compiled once.
macro_rules! kernel {
    ($entry:literal in $($file:literal),+) => {{
        use {gpulane::Kernel, std::sync::LazyLock};
        const SOURCE: &str = concat!($(include_str!(concat!("kernels/", $file))),+);
        static KERNEL: LazyLock<Result<Kernel>> = LazyLock::new(|| Kernel::wgsl(SOURCE, $entry));
        KERNEL.as_ref().map_err(Clone::clone)?
    }};
}
pub(super) use kernel;

/// The grid of a kernel that uses `lanes.wgsl`.
pub fn each_row(rows: usize) -> Grid {
    Grid::threads_2d(1, rows)
}

/// The grid of a kernel that takes four numbers at a time.
pub fn each_vector(numbers: usize) -> Grid {
    Grid::threads(numbers / 4)
}

/// Adds up the arrays of `total`'s length that `parts` is made of.
pub fn sum_parts(s: &Stream, parts: &Buffer<f32>, total: &mut impl FloatsMut) -> Result<()> {
    range!();
    let total = total.as_slice_mut();
    s.launch(
        kernel!("sum_parts" in "sum.wgsl"),
        each_vector(total.len()),
        (parts, total),
    )
}

pub fn embed(
    s: &Stream,
    shape: Shape,
    tokens: Slice<u32>,
    bytes: Slice<f32>,
    places: Slice<f32>,
) -> Result<Buffer<f32>> {
    range!();
    let mut x = s.empty(tokens.len() * shape.width)?.named("residual");
    s.launch(
        kernel!("embed" in "embedding.wgsl"),
        each_vector(x.len()),
        (shape.width as u32 / 4, tokens, bytes, places, &mut x),
    )?;
    Ok(x)
}

pub fn embed_backward(
    s: &Stream,
    shape: Shape,
    tokens: Slice<u32>,
    dx: &Buffer<f32>,
    mut d_bytes: SliceMut<f32>,
    mut d_places: SliceMut<f32>,
) -> Result<()> {
    range!();
    let count = tokens.len().div_ceil(32).min(128);
    let mut parts = s.zeros::<f32>(count * d_bytes.len())?;
    s.launch(
        kernel!("embed_backward" in "embedding.wgsl"),
        Grid::threads_2d(shape.width / 4, count),
        (shape.width as u32 / 4, tokens, dx, &mut parts),
    )?;
    sum_parts(s, &parts, &mut d_bytes)?;
    sum_parts(s, dx, &mut d_places)
}

/// A layer norm's result, and what its backward pass needs.
pub struct Norm {
    pub y: Buffer<f32>,
    normal: Buffer<f32>,
    scale: Buffer<f32>,
}

pub fn layer_norm(s: &Stream, x: &Buffer<f32>, weights: Slice<f32>) -> Result<Norm> {
    range!();
    let rows = x.len() / (weights.len() / 2);
    let (mut y, mut normal, mut scale) = (s.empty(x.len())?, s.empty(x.len())?, s.empty(rows)?);
    s.launch(
        kernel!("layer_norm" in "layer_norm.wgsl", "lanes.wgsl"),
        each_row(rows),
        (weights, x, &mut y, &mut normal, &mut scale),
    )?;
    Ok(Norm { y, normal, scale })
}

/// Adds to `dx`.
pub fn layer_norm_backward(
    s: &Stream,
    norm: &Norm,
    weights: Slice<f32>,
    dy: &Buffer<f32>,
    mut d_weights: SliceMut<f32>,
    dx: &mut Buffer<f32>,
) -> Result<()> {
    range!();
    let (rows, vectors) = (norm.scale.len(), weights.len() / 8);
    s.launch(
        kernel!("layer_norm_backward" in "layer_norm.wgsl", "lanes.wgsl"),
        each_row(rows),
        (weights, &norm.normal, dy, &norm.scale, dx),
    )?;
    let count = rows.div_ceil(8).min(512);
    let mut parts = s.empty::<f32>(count * weights.len())?;
    s.launch(
        kernel!("layer_norm_gradient" in "layer_norm.wgsl", "lanes.wgsl"),
        Grid::threads_2d(vectors, count),
        (vectors as u32, &norm.normal, dy, &mut parts),
    )?;
    sum_parts(s, &parts, &mut d_weights)
}

/// A linear layer with no bias. As in PyTorch, the weights have a row for each output.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub weights: Slice<'a, f32>,
    pub inputs: usize,
}

impl Linear<'_> {
    /// The views of `x`, the weights and `y`.
    fn views(self, x: &Buffer<f32>) -> [View; 3] {
        let inputs = self.inputs;
        let (rows, outputs) = (x.len() / inputs, self.weights.len() / inputs);
        [
            View::matrix(rows, inputs),
            View::matrix(outputs, inputs),
            View::matrix(rows, outputs),
        ]
    }

    pub fn forward(self, s: &Stream, x: &Buffer<f32>) -> Result<Buffer<f32>> {
        range!("linear");
        let [x_view, w, y_view] = self.views(x);
        let mut y = s.empty(y_view.numbers())?;
        matmul(s, (x, x_view), (&self.weights, w.t()), (&mut y, y_view))?;
        Ok(y)
    }

    /// Adds the result to `y`.
    pub fn forward_onto(self, s: &Stream, x: &Buffer<f32>, y: &mut Buffer<f32>) -> Result<()> {
        range!("linear");
        let [x_view, w, y_view] = self.views(x);
        matmul_add(s, (x, x_view), (&self.weights, w.t()), (y, y_view))
    }

    /// Gives `dx`.
    pub fn backward(
        self,
        s: &Stream,
        x: &Buffer<f32>,
        dy: &Buffer<f32>,
        mut d_weights: SliceMut<f32>,
    ) -> Result<Buffer<f32>> {
        range!("linear_backward");
        let [x_view, w, y_view] = self.views(x);
        matmul_deep(s, (dy, y_view.t()), (x, x_view), &mut d_weights)?;
        let mut dx = s.empty(x.len())?;
        matmul(s, (dy, y_view), (&self.weights, w), (&mut dx, x_view))?;
        Ok(dx)
    }
}

pub fn gelu(s: &Stream, x: &Buffer<f32>) -> Result<Buffer<f32>> {
    range!();
    let mut y = s.empty(x.len())?;
    s.launch(
        kernel!("gelu" in "gelu.wgsl"),
        each_vector(x.len()),
        (x, &mut y),
    )?;
    Ok(y)
}

/// Turns `dy` into `dx`.
pub fn gelu_backward(s: &Stream, x: &Buffer<f32>, mut dy: Buffer<f32>) -> Result<Buffer<f32>> {
    range!();
    s.launch(
        kernel!("gelu_backward" in "gelu.wgsl"),
        each_vector(x.len()),
        (x, &mut dy),
    )?;
    Ok(dy)
}

/// Leaves the tokens' losses, each times `share`, in `loss` as a few partial sums. Turns the logits
/// into their gradient.
pub fn cross_entropy(
    s: &Stream,
    mut logits: Buffer<f32>,
    targets: Slice<u32>,
    share: f32,
    loss: &mut Buffer<f32>,
) -> Result<Buffer<f32>> {
    range!();
    let mut losses = s.empty::<f32>(logits.len() / BYTES)?;
    s.launch(
        kernel!("cross_entropy" in "cross_entropy.wgsl", "lanes.wgsl"),
        each_row(losses.len()),
        (share, targets, &mut logits, &mut losses),
    )?;
    sum_parts(s, &losses, loss)?;
    Ok(logits)
}
