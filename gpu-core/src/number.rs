//! The number types that kernels and reductions know.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{f8e4m3, f8e5m2};

mod sealed {
    pub trait Sealed {}
}

/// A fixed-width number, which collectives can reduce.
pub trait Number: Scalar + sealed::Sealed {
    /// This type as a value.
    const TYPE: NumberType;
}

/// A value that a kernel can take directly: a number, an array of them, or a struct that opts in.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Step { rate: f32, count: u32 }
/// impl gpu_core::Scalar for Step {}
/// ```
pub trait Scalar: Pod + Send + Sync {
    /// The number type that the whole value is made of, if there is just one.
    const NUMBER: Option<NumberType> = None;
}

impl<T: Scalar, const N: usize> Scalar for [T; N] {
    const NUMBER: Option<NumberType> = T::NUMBER;
}

macro_rules! numbers {
    ($($variant:ident $ty:ident),*) => {
        /// A [`Number`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum NumberType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl NumberType {
            /// Every number type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one number, in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$ty>(),)* }
            }

            /// What `T` is made of, if it is a number or a short vector of them.
            #[inline(always)]
            pub(crate) fn of<T: 'static>() -> Option<Self> {
                let id = TypeId::of::<T>();
                $(if id == TypeId::of::<$ty>()
                    || id == TypeId::of::<[$ty; 2]>()
                    || id == TypeId::of::<[$ty; 3]>()
                    || id == TypeId::of::<[$ty; 4]>()
                {
                    return Some(Self::$variant);
                })*
                None
            }
        }

        impl fmt::Display for NumberType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => stringify!($ty),)* })
            }
        }

        $(
            impl sealed::Sealed for $ty {}
            impl Scalar for $ty { const NUMBER: Option<NumberType> = Some(NumberType::$variant); }
            impl Number for $ty { const TYPE: NumberType = NumberType::$variant; }
        )*
    };
}

numbers!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64, F8E4M3 f8e4m3, F8E5M2 f8e5m2);
