//! The numbers that the algorithms take, and their names in WGSL.

use gpu_core::{Number, bf16, f16};

/// `u32`, `i32`, `u64`, `i64`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Number + Named {
    /// What it is computed in: `f32` for `f16` and `bf16`, and else itself.
    type Wide: Element<Wide = Self::Wide> + Wide;
}

/// What WGSL calls a type. Other crates cannot name this trait, so they cannot add an [`Element`].
pub trait Named {
    const NAME: &str;
    /// The functions to and from its wide type.
    const WIDEN: &str;
    const NARROW: &str;
    const KIND: Kind;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unsigned,
    Signed,
    /// With the bits of its significand.
    Float(u32),
}

/// A type that kernels compute in.
pub trait Wide: Copy + PartialOrd + std::fmt::Debug {
    const LEAST: Self;
    const GREATEST: Self;

    /// These convert as `as` does.
    fn from_integer(number: i128) -> Self;
    fn from_float(number: f64) -> Self;
    fn integer(self) -> i128;
    fn float(self) -> f64;
    /// Its neighbours, or itself where it has none.
    fn below(self) -> Self;
    fn above(self) -> Self;
}

macro_rules! elements {
    ($($ty:ident: $wide:ident, $kind:expr, $widen:literal, $narrow:literal;)*) => {$(
        impl Element for $ty {
            type Wide = $wide;
        }

        impl Named for $ty {
            const NAME: &str = stringify!($ty);
            const WIDEN: &str = $widen;
            const NARROW: &str = $narrow;
            const KIND: Kind = $kind;
        }
    )*};
}

elements! {
    u32: u32, Kind::Unsigned, "", "";
    i32: i32, Kind::Signed, "", "";
    u64: u64, Kind::Unsigned, "", "";
    i64: i64, Kind::Signed, "", "";
    f16: f32, Kind::Float(11), "f32", "f16";
    bf16: f32, Kind::Float(8), "from_bf16", "to_bf16";
    f32: f32, Kind::Float(24), "", "";
    f64: f64, Kind::Float(53), "", "";
}

macro_rules! wide {
    ($($ty:ident),*: $least:ident, $greatest:ident, |$x:ident| $below:expr, $above:expr) => {$(
        impl Wide for $ty {
            const LEAST: Self = $ty::$least;
            const GREATEST: Self = $ty::$greatest;

            fn from_integer(number: i128) -> Self {
                number as Self
            }

            fn from_float(number: f64) -> Self {
                number as Self
            }

            fn integer(self) -> i128 {
                self as i128
            }

            fn float(self) -> f64 {
                self as f64
            }

            fn below(self) -> Self {
                let $x = self;
                $below
            }

            fn above(self) -> Self {
                let $x = self;
                $above
            }
        }
    )*};
}

wide!(u32, i32, u64, i64: MIN, MAX, |x| x.saturating_sub(1), x.saturating_add(1));
wide!(f32, f64: NEG_INFINITY, INFINITY, |x| x.next_down(), x.next_up());
