//! The arithmetic of reductions: in rank order, and rounded to the elements' own type at each step.

use gpu_core::{NumberType, Reduce, bf16, f8e4m3, f8e5m2, f16};

/// Combines `inputs`, which are of one length and at least one, element by element.
pub(super) fn reduce(how: Reduce, number: NumberType, inputs: &[&[u8]]) -> Vec<u8> {
    let ranks = inputs.len();
    macro_rules! integers {
        ($type:ty) => {{
            let combine: fn($type, $type) -> $type = match how {
                Reduce::Product => <$type>::wrapping_mul,
                Reduce::Min => Ord::min,
                Reduce::Max => Ord::max,
                _ => <$type>::wrapping_add,
            };
            // The number of ranks need not fit the type.
            let divisor = if how == Reduce::Average { ranks } else { 1 } as i128;
            let finish = |all| ((i128::from(all) / divisor) as $type).to_ne_bytes();
            fold(inputs, <$type>::from_ne_bytes, combine, finish)
        }};
    }
    macro_rules! floats {
        ($type:ty, $narrow:expr) => {
            floats(
                how,
                inputs,
                |bytes| <$type>::from_ne_bytes(bytes).into(),
                |wide| $narrow(wide).to_ne_bytes(),
            )
        };
    }
    macro_rules! small_floats {
        ($type:ty) => {
            floats(
                how,
                inputs,
                |[bits]| <$type>::from_bits(bits).to_f32().into(),
                |wide| [<$type>::from_f32(wide as f32).to_bits()],
            )
        };
    }
    match number {
        NumberType::F8E4M3 => small_floats!(f8e4m3),
        NumberType::F8E5M2 => small_floats!(f8e5m2),
        NumberType::I8 => integers!(i8),
        NumberType::I16 => integers!(i16),
        NumberType::U16 => integers!(u16),
        NumberType::I32 => integers!(i32),
        NumberType::U32 => integers!(u32),
        NumberType::I64 => integers!(i64),
        NumberType::U64 => integers!(u64),
        NumberType::F16 => floats!(f16, f16::from_f64),
        NumberType::Bf16 => floats!(bf16, bf16::from_f64),
        NumberType::F32 => floats!(f32, |wide| wide as f32),
        NumberType::F64 => floats!(f64, |wide: f64| wide),
        _ => integers!(u8),
    }
}

fn floats<const N: usize>(
    how: Reduce,
    inputs: &[&[u8]],
    widen: impl Fn([u8; N]) -> f64,
    narrow: impl Fn(f64) -> [u8; N],
) -> Vec<u8> {
    let round = |wide| widen(narrow(wide));
    match how {
        Reduce::Product => fold(inputs, &widen, |a, b| round(a * b), &narrow),
        Reduce::Min => fold(inputs, &widen, f64::min, &narrow),
        Reduce::Max => fold(inputs, &widen, f64::max, &narrow),
        // NCCL scales before it adds, so an average that fits never overflows. A power of two is exact.
        Reduce::Average => {
            let (ranks, scale) = (inputs.len() as f64, inputs.len().next_power_of_two() as f64);
            fold(
                inputs,
                |x| widen(x) / scale,
                |a, b| a + b,
                |sum| narrow(sum / (ranks / scale)),
            )
        }
        _ => fold(inputs, &widen, |a, b| round(a + b), &narrow),
    }
}

fn fold<const N: usize, T: Copy>(
    inputs: &[&[u8]],
    read: impl Fn([u8; N]) -> T,
    combine: impl Fn(T, T) -> T,
    write: impl Fn(T) -> [u8; N],
) -> Vec<u8> {
    let mut totals = Vec::from_iter(inputs[0].as_chunks().0.iter().map(|&bytes| read(bytes)));
    for input in &inputs[1..] {
        for (total, &next) in totals.iter_mut().zip(input.as_chunks().0) {
            *total = combine(*total, read(next));
        }
    }
    totals.into_iter().flat_map(write).collect()
}
