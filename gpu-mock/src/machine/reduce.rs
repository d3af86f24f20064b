//! The arithmetic of reductions: in rank order, in the elements' own type.

use gpu_core::{NumberType, Reduce, bf16, f8e4m3, f8e5m2, f16};

/// Combines `inputs`, which are of one length and at least one, element by element.
pub(super) fn reduce(how: Reduce, number: NumberType, inputs: &[&[u8]]) -> Vec<u8> {
    let (mut result, ranks) = (inputs[0].to_vec(), inputs.len());
    macro_rules! fold {
        ($type:ty, $sum:expr, $product:expr, $divide:expr) => {{
            const SIZE: usize = size_of::<$type>();
            let combine: fn($type, $type) -> $type = match how {
                Reduce::Product => $product,
                Reduce::Min => <$type>::min,
                Reduce::Max => <$type>::max,
                _ => $sum,
            };
            let totals = result.as_chunks_mut::<SIZE>().0;
            for input in &inputs[1..] {
                for (total, next) in totals.iter_mut().zip(input.as_chunks::<SIZE>().0) {
                    *total = combine(
                        <$type>::from_ne_bytes(*total),
                        <$type>::from_ne_bytes(*next),
                    )
                    .to_ne_bytes();
                }
            }
            if how == Reduce::Average {
                let divide: &dyn Fn($type) -> $type = &$divide;
                totals.iter_mut().for_each(|total| {
                    *total = divide(<$type>::from_ne_bytes(*total)).to_ne_bytes()
                });
            }
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            // The number of ranks need not fit the type.
            fold!(
                $type,
                <$type>::wrapping_add,
                <$type>::wrapping_mul,
                |sum| (i128::from(sum) / ranks as i128) as $type
            )
        };
    }
    macro_rules! floats {
        ($type:ty, $narrow:expr) => {
            fold!($type, |a, b| a + b, |a, b| a * b, |sum| $narrow(
                f64::from(sum) / ranks as f64
            ))
        };
    }
    macro_rules! small_floats {
        ($type:ty) => {
            for (at, total) in result.iter_mut().enumerate() {
                let round = |wide| <$type>::from_f32(wide).to_f32();
                let values = inputs
                    .iter()
                    .map(|input| <$type>::from_bits(input[at]).to_f32());
                let all = values.reduce(|a, b| match how {
                    Reduce::Product => round(a * b),
                    Reduce::Min => a.min(b),
                    Reduce::Max => a.max(b),
                    _ => round(a + b),
                });
                let divisor = if how == Reduce::Average { ranks } else { 1 };
                *total = <$type>::from_f32(all.unwrap_or(0.0) / divisor as f32).to_bits();
            }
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
        NumberType::F64 => floats!(f64, |wide| wide),
        _ => integers!(u8),
    }
    result
}
