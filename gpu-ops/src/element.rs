//! The numbers and the memory that the operations take.

use gpu_core::{AsSlice, AsSliceMut, DeviceMemory, Number, bf16, f16};

/// `f16`, `bf16`, `f32` or `f64`.
pub trait Float: Number + sealed::Sealed {
    /// What sums of it are kept in: `f64` for `f64`, and else `f32`.
    type Sum: Float<Sum = Self::Sum>;

    /// The nearest number of this type.
    fn from_f64(number: f64) -> Self;

    /// The same number.
    fn to_f64(self) -> f64;
}

mod sealed {
    pub trait Sealed {}
    pub trait Factor<U> {}
}

macro_rules! floats {
    ($($float:ty: $sum:ty, $nearest:expr;)*) => {$(
        impl sealed::Sealed for $float {}
        impl Float for $float {
            type Sum = $sum;

            fn from_f64(number: f64) -> Self {
                $nearest(number)
            }

            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}

floats! {
    f16: f32, f16::from_f64;
    bf16: f32, bf16::from_f64;
    f32: f32, |number| number as f32;
    f64: f64, |number| number;
}

/// A type whose products can be stored as `U`: as itself, or as `f32` if it is `f16` or `bf16`.
#[diagnostic::on_unimplemented(
    message = "a product of `{Self}` matrices cannot be stored as `{U}`",
    note = "the result has the factors' type, or is `f32` if they are `f16` or `bf16`"
)]
pub trait Factor<U>: Float + sealed::Factor<U> {}

macro_rules! factors {
    ($($factor:ty => $result:ty),*) => {$(
        impl sealed::Factor<$result> for $factor {}
        impl Factor<$result> for $factor {}
    )*};
}

factors!(f16 => f16, f16 => f32, bf16 => bf16, bf16 => f32, f32 => f32, f64 => f64);

/// Device memory to read: `&` a buffer, or a slice of one.
pub trait Input<T>: AsSlice<Element = T, Memory = DeviceMemory> {}
impl<T, S: AsSlice<Element = T, Memory = DeviceMemory>> Input<T> for S {}

/// Device memory to write: `&mut` a buffer, or a mutable slice of one.
pub trait Output<T>: Input<T> + AsSliceMut {}
impl<T, S: Input<T> + AsSliceMut> Output<T> for S {}
