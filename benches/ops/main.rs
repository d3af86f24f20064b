//! `gpulane::ops` on an NVIDIA GPU: `matmul` beside cuBLASLt called directly, and `attention`, which
//! `pytorch.py` sets beside PyTorch's.
//!
//! `cargo bench --bench ops [-- matmul attention]`. With `GPULANE_DEVICE=wgpu`, or with no cuBLASLt for
//! gpulane to find, it times the WGSL kernels.

mod direct;

use direct::Direct;
use gpu_testkit::timing::{Outcome, median};
use gpulane::ops::{
    Attention, Factor, Float, Gradients, Heads, HeadsMut, Matmul, Matrix, MatrixMut,
};
use gpulane::{AsSliceMut, Buffer, Stream, bf16, f16};

/// Zeros would let the tensor cores run faster than they do on real data.
fn random<T: Float>(s: &Stream, len: usize) -> Outcome<Buffer<T>> {
    const PERIOD: usize = 1_000_003;
    let hash = |at: usize| {
        (at as u64)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .swap_bytes()
            .wrapping_mul(0xbf58_476d_1ce4_e5b9)
    };
    let some = Vec::from_iter(
        (0..PERIOD.min(len)).map(|at| T::from_f64(hash(at) as i64 as f64 / i64::MAX as f64)),
    );
    let (some, mut all) = (s.upload(&some)?, s.empty(len)?);
    for start in (0..len).step_by(PERIOD) {
        let count = PERIOD.min(len - start);
        s.copy(some.slice(..count)?, all.slice_mut(start..start + count)?)?;
    }
    Ok(all)
}

/// The median seconds of the device for one call of each contender. They take turns, so that the
/// card's heat falls on all alike. A contender is told how many calls to queue.
fn times<const N: usize>(
    s: &Stream,
    mut queue: impl FnMut(usize, usize) -> Outcome,
) -> Outcome<[f64; N]> {
    const CALLS: usize = 8;
    let mut rounds = [(); N].map(|()| Vec::new());
    for turn in 0..12 * N {
        let contender = (turn + turn / N) % N;
        queue(contender, 1)?;
        let start = s.timestamp()?;
        queue(contender, CALLS)?;
        rounds[contender].push(s.timestamp()?.since(&start)?.as_secs_f64() / CALLS as f64);
    }
    Ok(rounds.map(median))
}

#[derive(Clone, Copy)]
struct Product {
    /// The rows, columns and depth.
    sizes: [usize; 3],
    /// Whether `a` and `b` are transposed.
    transposed: [bool; 2],
    bias: bool,
    add: bool,
    tf32: bool,
}

fn matmul<T: Factor<U>, U: Float>(s: &Stream, name: &str, product: Product) -> Outcome {
    let Product {
        sizes: [rows, columns, depth],
        transposed,
        ..
    } = product;
    let (a, b, bias) = (
        random::<T>(s, rows * depth)?,
        random::<T>(s, depth * columns)?,
        random::<U>(s, columns)?,
    );
    let mut c = s.zeros::<U>(rows * columns)?;
    let view = |data, rows, columns, transposed| match transposed {
        true => Matrix::new(data, columns, rows).t(),
        false => Matrix::new(data, rows, columns),
    };
    let mut settings = Matmul::new().beta(product.add.into()).tf32(product.tf32);
    if product.bias {
        settings = settings.bias(&bias);
    }
    let mut direct = (s.device().backend() == "cuda")
        .then(|| Direct::new(s, product, &a, &b, &bias))
        .transpose()?;
    let [ours, theirs] = times(s, |contender, calls| match &mut direct {
        Some(direct) if contender == 1 => direct.run(s, &mut c, calls),
        _ => Ok((0..calls).try_for_each(|_| {
            let (a, b) = (
                view(&a, rows, depth, transposed[0]),
                view(&b, depth, columns, transposed[1]),
            );
            settings.run(s, a, b, MatrixMut::new(&mut c, rows, columns))
        })?),
    })?;
    let (types, shape) = (
        format!("{} to {}", T::TYPE, U::TYPE),
        format!("{rows} x {columns} x {depth}"),
    );
    let rate = 2e-12 * (rows * columns * depth) as f64 / ours;
    let ratio = direct.map_or(String::new(), |_| {
        format!("{:.3}x the speed of cuBLASLt", theirs / ours)
    });
    println!(
        "{name:18} {types:13} {shape:20} {:8.1} us {rate:6.1} TFLOP/s  {ratio}",
        ours * 1e6
    );
    Ok(())
}

fn products(s: &Stream, all: bool) -> Outcome {
    let plain = |sizes, transposed| Product {
        sizes,
        transposed,
        bias: false,
        add: false,
        tf32: false,
    };
    let square = plain([4096; 3], [false; 2]);
    matmul::<bf16, bf16>(s, "square", square)?;
    matmul::<f16, f16>(s, "square", square)?;
    matmul::<f32, f32>(
        s,
        "square, TF32",
        Product {
            tf32: true,
            ..square
        },
    )?;
    matmul::<f32, f32>(s, "square", square)?;
    matmul::<f64, f64>(s, "square", square)?;
    if !all {
        return Ok(());
    }
    // The products of a step of GPT-2 124M, as examples/train makes them.
    let tokens = 16 * 1024;
    for (name, inputs, outputs) in [
        ("qkv", 768, 2304),
        ("mix", 768, 768),
        ("up", 768, 3072),
        ("down", 3072, 768),
    ] {
        let forward = Product {
            bias: true,
            ..plain([tokens, outputs, inputs], [false; 2])
        };
        match outputs {
            768 => matmul::<bf16, f32>(
                s,
                name,
                Product {
                    add: true,
                    ..forward
                },
            )?,
            _ => matmul::<bf16, bf16>(s, name, forward)?,
        }
        matmul::<bf16, bf16>(
            s,
            &format!("{name}, dx"),
            plain([tokens, inputs, outputs], [false, true]),
        )?;
        matmul::<bf16, f32>(
            s,
            &format!("{name}, dw"),
            plain([inputs, outputs, tokens], [true, false]),
        )?;
    }
    matmul::<bf16, bf16>(s, "logits", plain([tokens, 50304, 768], [false, true]))?;
    matmul::<bf16, bf16>(s, "logits, dx", plain([tokens, 768, 50304], [false; 2]))?;
    matmul::<bf16, f32>(s, "logits, dw", plain([50304, 768, tokens], [true, false]))
}

fn attention<T: Float<Sum = f32>>(
    s: &Stream,
    shape @ [batch, tokens, heads, size]: [usize; 4],
) -> Outcome {
    let (len, causal) = (
        shape.iter().product::<usize>(),
        Attention::new().causal(true),
    );
    let (qkv, dy) = (random::<T>(s, 3 * len)?, random::<T>(s, len)?);
    let (mut y, mut log_sums, mut d_qkv) = (s.empty(len)?, s.empty(len / size)?, s.empty(3 * len)?);
    let (qkv, dy) = (Heads::packed(&qkv, shape), Heads::new(&dy, shape));
    let [forward, both] = times(s, |with_backward, calls| {
        for _ in 0..calls {
            causal.forward(s, qkv, HeadsMut::new(&mut y, shape), &mut log_sums)?;
            if with_backward == 1 {
                causal.backward(
                    s,
                    qkv,
                    Heads::new(&y, shape),
                    &log_sums,
                    dy,
                    Gradients::Packed(d_qkv.as_slice_mut()),
                )?;
            }
        }
        Ok(())
    })?;
    let [forward, both] = [forward * 1e6, both * 1e6];
    println!(
        "attention {} {batch} x {heads} x {tokens} x {size}: forward {forward:.1} us, with backward {both:.1} us",
        T::TYPE
    );
    Ok(())
}

fn main() -> Outcome {
    let names = Vec::from_iter(std::env::args().skip(1).filter(|name| name != "--bench"));
    if let Some(name) = names
        .iter()
        .find(|&name| name != "matmul" && name != "attention")
    {
        return Err(
            format!("nothing is named {name:?}; the names are matmul and attention").into(),
        );
    }
    let wanted = |name: &str| names.is_empty() || names.iter().any(|it| it == name);
    let s = gpulane::default_device()?.stream("main")?;
    println!("{}, {}", s.device(), s.device().info().name);
    if wanted("matmul") {
        products(
            &s,
            s.device().backend() == "cuda" && gpulane::cuda::libraries::cublaslt().is_ok(),
        )?;
    }
    if wanted("attention") {
        attention::<bf16>(&s, [16, 1024, 12, 64])?;
        attention::<bf16>(&s, [2, 4096, 16, 128])?;
        attention::<f32>(&s, [16, 1024, 12, 64])?;
    }
    Ok(())
}
