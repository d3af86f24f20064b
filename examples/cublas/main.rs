//! A dense layer, `relu(scale · x × w + bias)`, whose matrix product is cuBLAS's.
//!
//! The product is a library call, so it goes into one graph with the two WGSL kernels. On a device
//! that is not CUDA's, its twin runs.

mod blas;

use gpulane::{Error, Grid, Kernel, Result};

const SCALE: &str = "
    @group(0) @binding(0) var<uniform> factor: f32;
    @group(0) @binding(1) var<storage, read_write> x: array<f32>;

    @compute @workgroup_size(256)
    fn scale(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&x) { x[id.x] *= factor; }
    }";

const ACTIVATE: &str = "
    @group(0) @binding(0) var<storage> bias: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;

    @compute @workgroup_size(256)
    fn activate(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&y) { y[id.x] = max(y[id.x] + bias[id.x % arrayLength(&bias)], 0.0); }
    }";

const ROWS: usize = 48;
const INNER: usize = 256;
const COLUMNS: usize = 40;

/// Small whole numbers, so that every sum is exact in any order.
fn numbers(len: usize, seed: usize) -> Vec<f32> {
    let number = |at: usize| ((at + seed).wrapping_mul(2_654_435_761) >> 11) % 9;
    (0..len).map(|at| number(at) as f32 - 4.0).collect()
}

fn main() -> Result<()> {
    let device = gpulane::default_device()?;
    let stream = device.stream("main")?;
    let (scale, activate) = (
        Kernel::wgsl(SCALE, "scale")?,
        Kernel::wgsl(ACTIVATE, "activate")?,
    );
    let multiply = blas::multiply()?;

    let (inputs, weights, biases) = (
        numbers(ROWS * INNER, 1),
        numbers(INNER * COLUMNS, 2),
        numbers(COLUMNS, 3),
    );
    let (w, bias) = (stream.upload(&weights)?, stream.upload(&biases)?);
    let (mut x, mut y) = (
        stream.upload(&inputs)?,
        stream.empty::<f32>(ROWS * COLUMNS)?,
    );

    let shape = [ROWS, INNER, COLUMNS].map(|side| side as i32);
    let layer = stream.capture(|s| {
        s.launch(&scale, Grid::threads(x.len()), (2.0f32, &mut x))?;
        s.launch(&multiply, Grid::threads(y.len()), (shape, &x, &w, &mut y))?;
        s.launch(&activate, Grid::threads(y.len()), (&bias, &mut y))
    })?;
    // Each replay doubles `x` again, so a product that ran out of turn would show.
    let mut outputs = Vec::new();
    for _ in 0..4 {
        stream.replay(&layer)?;
        outputs.push(stream.download(&y)?);
    }

    let product = |at: usize| -> f32 {
        let row = &inputs[at / COLUMNS * INNER..][..INNER];
        let column = weights[at % COLUMNS..].iter().step_by(COLUMNS);
        row.iter().zip(column).map(|(x, w)| x * w).sum()
    };
    let products: Vec<_> = (0..y.len()).map(product).collect();
    for (output, factor) in outputs.into_iter().zip([2.0, 4.0, 8.0, 16.0]) {
        for (at, found) in output.wait()?.into_iter().enumerate() {
            let expected = (factor * products[at] + biases[at % COLUMNS]).max(0.0);
            if found != expected {
                let text = format!("at scale {factor}, element {at} is {found}, not {expected}");
                return Err(Error::other(text));
            }
        }
        println!("{device}: scale {factor}: all {ROWS} × {COLUMNS} outputs match the CPU");
    }
    Ok(())
}
