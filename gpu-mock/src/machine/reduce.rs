//! The arithmetic of reductions: in rank order, in the elements' own type.

use gpu_core::{NumberType, Reduce, bf16, f16};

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
    match number {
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
