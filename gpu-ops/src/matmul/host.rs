//! Products on the simulator, as a closure that runs at the host's speed.

use std::ops::{AddAssign, Mul};

use gpu_core::{
    Capability, Device, DeviceKind, Error, ErrorKind, Grid, NativeKernel, NumberType, Result,
    Simulation, Stream, bf16, f16,
};

use super::product::{Operands, Product, Stored, with_operands};
use crate::Float;
use crate::kernels::Kernels;

pub(super) fn takes(device: &Device) -> bool {
    device.info().kind == DeviceKind::Simulated && device.supports(Capability::NativeKernels)
}

#[track_caller]
pub(super) fn run<T: Float, U: Float>(stream: &Stream, operands: Operands<'_, T, U>) -> Result<()> {
    static KERNELS: Kernels<[NumberType; 2]> = Kernels::new();
    let kernel = KERNELS.get([T::TYPE, U::TYPE], |&elements| {
        let no_code = NativeKernel::library("matmul", |_| {
            Err(Error::new(
                ErrorKind::Unsupported,
                "it is for the simulator",
            ))
        });
        // SAFETY: it queues nothing on a device.
        unsafe {
            with_operands::<T, U>(no_code)
                .simulate(simulation(elements))
                .declare()
        }
    })?;
    let Operands {
        product,
        a,
        b,
        bias,
        c,
    } = operands;
    let _declared = product.workload::<T, U>().enter();
    stream.launch(&kernel, Grid::groups([1; 3]), (product, a, b, bias, c))
}

/// This is not generic, so that the loops are compiled with this crate's optimisation level.
fn simulation(elements: [NumberType; 2]) -> fn(&Simulation<'_>) -> Result<()> {
    match elements {
        [NumberType::F16, NumberType::F16] => simulate::<f16, f16, f32>,
        [NumberType::F16, _] => simulate::<f16, f32, f32>,
        [NumberType::Bf16, NumberType::Bf16] => simulate::<bf16, bf16, f32>,
        [NumberType::Bf16, _] => simulate::<bf16, f32, f32>,
        [NumberType::F32, _] => simulate::<f32, f32, f32>,
        _ => simulate::<f64, f64, f64>,
    }
}

/// It asks for each row by itself, since what lies between rows need not have been written.
fn simulate<T: Float, U: Float, S>(launch: &Simulation<'_>) -> Result<()>
where
    S: Float + Mul<Output = S> + AddAssign,
{
    let p: Product = launch.value("product")?;
    let row_of_c = |matrix: usize, row: usize| {
        let start = matrix * p.c[0] + row * p.c[1];
        start..start + p.columns
    };
    if p.beta != 0.0 {
        for at in 0..p.batch * p.rows {
            launch.copy_part::<U>("c", row_of_c(at / p.rows, at % p.rows))?;
        }
    }
    let (bias, c) = (launch.read::<U>("bias")?, launch.write::<U>("c")?);

    let ([a, b, _], mut sums) = (p.stored(), vec![S::zeroed(); p.columns]);
    for matrix in 0..p.batch {
        let (a, b) = (
            dense::<T, S>(launch, "a", &a, matrix)?,
            dense::<T, S>(launch, "b", &b, matrix)?,
        );
        for row in 0..p.rows {
            sums.fill(S::zeroed());
            for (&x, ys) in a[row * p.depth..].iter().zip(b.chunks_exact(p.columns)) {
                sums.iter_mut().zip(ys).for_each(|(sum, &y)| *sum += x * y);
            }
            for (column, (c, sum)) in c[row_of_c(matrix, row)].iter_mut().zip(&sums).enumerate() {
                let old = if p.beta == 0.0 {
                    0.0
                } else {
                    p.beta * c.to_f64()
                };
                let bias = bias.get(row * p.bias[1] + column * p.bias[2]);
                let x = p.alpha * sum.to_f64() + old + bias.map_or(0.0, |bias| bias.to_f64());
                *c = U::from_f64(if p.gelu == 0 { x } else { gelu(x) });
            }
        }
    }
    Ok(())
}

fn gelu(x: f64) -> f64 {
    x / (1.0 + (-(8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)).exp())
}

/// One matrix of a factor, row by row as the product sees it.
fn dense<T: Float, S: Float>(
    launch: &Simulation<'_>,
    name: &str,
    factor: &Stored,
    matrix: usize,
) -> Result<Vec<S>> {
    if factor.layout.is_empty() {
        return Ok(Vec::new());
    }
    let ([_, lines, length], [stride, pitch, _]) = (factor.layout.sizes, factor.layout.strides);
    let (across, along) = if factor.transposed {
        (1, lines)
    } else {
        (length, 1)
    };
    let mut dense = vec![S::zeroed(); lines * length];
    for line in 0..lines {
        let start = matrix * stride + line * pitch;
        let from = launch.read_part::<T>(name, start..start + length)?;
        let to = dense[line * across..].iter_mut().step_by(along);
        to.zip(from)
            .for_each(|(to, from)| *to = S::from_f64(from.to_f64()));
    }
    Ok(dense)
}
