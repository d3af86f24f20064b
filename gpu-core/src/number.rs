//! The number types that kernels and reductions know.

pub(crate) mod shape;

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
pub use gpu_derive::Struct;
use half::{bf16, f16};

use crate::{f8e4m3, f8e5m2};
use shape::Shape;

/// What the `Struct` derive expands to. It is no part of the API.
#[doc(hidden)]
pub mod derive_support {
    pub use super::shape::*;
}

mod sealed {
    pub trait Sealed {}
}

/// A fixed-width number, which collectives can reduce.
pub trait Number: Scalar + sealed::Sealed {
    /// This type as a value.
    const TYPE: NumberType;
}

/// A value that a kernel can take directly: a number, a [`Struct`], or an array of them.
///
/// A struct that only native kernels take can implement it with an empty `impl` instead.
#[diagnostic::on_unimplemented(
    note = "a struct of your own needs `#[derive(gpulane::Struct)]`",
    note = "as a field of one, a type of another crate needs `#[gpulane(like = \"[f32; 3]\")]` or similar"
)]
pub trait Scalar: Pod + Send + Sync {
    /// The number type that the whole value is made of, if there is just one.
    const NUMBER: Option<NumberType> = None;
    #[doc(hidden)]
    const SHAPE: Shape = Shape::Opaque;
}

impl<T: Scalar, const N: usize> Scalar for [T; N] {
    const NUMBER: Option<NumberType> = T::NUMBER;
    const SHAPE: Shape = Shape::Array(&T::SHAPE, N);
}

/// A struct whose fields are described, so that one definition serves Rust and WGSL. Derive it.
///
/// A launch checks it against the kernel's struct by each field's name, offset and type, as a value and
/// as a buffer's element. [`Source::declare`](crate::Source::declare) writes the WGSL.
///
/// ```
/// #[repr(C)]
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, gpu_core::Struct)]
/// # #[gpulane(crate = "gpu_core")]
/// struct Body {
///     position: [f32; 3],
///     _padding: u32,
///     velocity: [f32; 3],
///     #[gpulane(rename = "kind")]
///     r#type: u32,
/// }
/// ```
///
/// Two to four numbers are a vector. A field whose name starts with `_` is padding, and may have any type.
///
/// | In `#[gpulane(..)]` | Meaning |
/// |---|---|
/// | `rename = "name"` | The struct's or the field's name in WGSL |
/// | `crate = "path"` | On the struct: where this crate is, if not at `gpulane` |
/// | `array` | Two to four numbers are an array, which is aligned as one number is |
/// | `matrix` | `[[f32; R]; C]` is `matCxR<f32>` |
/// | `atomic` | Each number is an `atomic` |
/// | `like = "[f32; 3]"` | The field's type, of another crate, is made as this one is |
///
/// It does not compile if WGSL would place a field elsewhere,
///
/// ```compile_fail,E0080
/// # #[repr(C)]
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, gpu_core::Struct)]
/// # #[gpulane(crate = "gpu_core")]
/// struct Body { mass: f32, position: [f32; 3] }
/// ```
///
/// would make the struct longer,
///
/// ```compile_fail,E0080
/// # #[repr(C)]
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, gpu_core::Struct)]
/// # #[gpulane(crate = "gpu_core")]
/// struct Body { position: [f32; 3] }
/// ```
///
/// has no type for a field,
///
/// ```compile_fail,E0080
/// # #[repr(C)]
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, gpu_core::Struct)]
/// # #[gpulane(crate = "gpu_core")]
/// struct Pixel { colour: [u8; 4] }
/// ```
///
/// or reserves a name.
///
/// ```compile_fail,E0080
/// # #[repr(C)]
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, gpu_core::Struct)]
/// # #[gpulane(crate = "gpu_core")]
/// struct Step { target: f32 }
/// ```
pub trait Struct: Scalar {}

macro_rules! numbers {
    ($($variant:ident $ty:ident),*) => {
        /// A [`Number`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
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
            impl Scalar for $ty {
                const NUMBER: Option<NumberType> = Some(NumberType::$variant);
                const SHAPE: Shape = Shape::Number(NumberType::$variant);
            }
            impl Number for $ty { const TYPE: NumberType = NumberType::$variant; }
        )*
    };
}

numbers!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64, F8E4M3 f8e4m3, F8E5M2 f8e5m2);

impl NumberType {
    /// The `enable` that a WGSL source needs for it, or nothing. WGSL's name for it is Rust's.
    pub const fn wgsl_directive(self) -> &'static str {
        match self {
            Self::F16 => "enable f16; ",
            Self::Bf16 => "enable bf16; ",
            Self::F64 => "enable wgpu_f64; ",
            Self::I16 | Self::U16 => "enable wgpu_int16; ",
            _ => "",
        }
    }
}
