//! Reductions on the host.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{NumberType, Reduce, f8e4m3, f8e5m2};

/// The reduction of `inputs`, which are arrays of `number` of one length, in order of rank.
pub(crate) fn reduce(reduce: Reduce, number: NumberType, inputs: &[Vec<u8>]) -> Vec<u8> {
    let ranks = inputs.len();
    // A float average divides in two steps. The first, by a power of two, keeps the sum from overflowing.
    let (divide_each, divide_all) = match (reduce, ranks.next_power_of_two() as f64) {
        (Reduce::Average, power) => (power, ranks as f64 / power),
        _ => (1.0, 1.0),
    };
    macro_rules! integers {
        ($ty:ty) => {{
            let combine: fn($ty, $ty) -> $ty = match reduce {
                Reduce::Sum | Reduce::Average => <$ty>::wrapping_add,
                Reduce::Product => <$ty>::wrapping_mul,
                Reduce::Min => Ord::min,
                Reduce::Max => Ord::max,
            };
            let finish = |all| {
                if reduce == Reduce::Average {
                    (i128::from(all) / ranks as i128) as $ty
                } else {
                    all
                }
            };
            fold(inputs, |x: $ty| x, combine, finish)
        }};
    }
    macro_rules! floats {
        ($narrow:expr, $widen:expr) => {{
            let combine: fn(f64, f64) -> f64 = match reduce {
                Reduce::Sum | Reduce::Average => |a, b| a + b,
                Reduce::Product => |a, b| a * b,
                Reduce::Min => f64::min,
                Reduce::Max => f64::max,
            };
            let widen: fn(_) -> f64 = $widen;
            fold(
                inputs,
                |x| widen(x) / divide_each,
                combine,
                |all| $narrow(all / divide_all),
            )
        }};
    }
    match number {
        NumberType::I8 => integers!(i8),
        NumberType::U8 => integers!(u8),
        NumberType::I16 => integers!(i16),
        NumberType::U16 => integers!(u16),
        NumberType::I32 => integers!(i32),
        NumberType::U32 => integers!(u32),
        NumberType::I64 => integers!(i64),
        NumberType::U64 => integers!(u64),
        NumberType::F16 => floats!(f16::from_f64, f16::to_f64),
        NumberType::Bf16 => floats!(bf16::from_f64, bf16::to_f64),
        NumberType::F8E4M3 => floats!(|x| f8e4m3::from_f32(x as f32), |x: f8e4m3| x
            .to_f32()
            .into()),
        NumberType::F8E5M2 => floats!(|x| f8e5m2::from_f32(x as f32), |x: f8e5m2| x
            .to_f32()
            .into()),
        NumberType::F32 => floats!(|x| x as f32, |x: f32| f64::from(x)),
        NumberType::F64 => floats!(|x| x, |x: f64| x),
    }
}

fn fold<T: Pod, A: Copy>(
    inputs: &[Vec<u8>],
    widen: impl Fn(T) -> A,
    combine: fn(A, A) -> A,
    finish: impl Fn(A) -> T,
) -> Vec<u8> {
    let Some((first, rest)) = inputs.split_first() else {
        return Vec::new();
    };
    let read = |bytes: &[u8]| widen(bytemuck::pod_read_unaligned(bytes));
    let mut all: Vec<A> = first.chunks_exact(size_of::<T>()).map(read).collect();
    for input in rest {
        all.iter_mut()
            .zip(input.chunks_exact(size_of::<T>()))
            .for_each(|(all, bytes)| *all = combine(*all, read(bytes)));
    }
    bytemuck::cast_slice(&all.into_iter().map(finish).collect::<Vec<T>>()).to_vec()
}
