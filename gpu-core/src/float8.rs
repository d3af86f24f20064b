//! The two 8-bit floats of NVIDIA's GPUs, as types to store and to reduce. Arithmetic goes through `f32`.

use std::fmt;

use bytemuck::{Pod, Zeroable};

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, fraction: $fraction:expr, max: $max:expr, infinity: $infinity:expr) => {
        $(#[$doc])*
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The greatest finite value.
            pub const MAX: Self = Self($max);
            const FORMAT: Format = Format { fraction: $fraction, max: $max, infinity: $infinity };

            /// The value with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, with ties to even. As on the GPU, all that is beyond
            /// [`MAX`](Self::MAX) becomes that, infinity too.
            pub fn from_f32(value: f32) -> Self {
                Self(Self::FORMAT.narrow(value))
            }

            /// The same value, exactly.
            pub fn to_f32(self) -> f32 {
                Self::FORMAT.widen(self.0)
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float8! {
    /// A float with 4 bits of exponent and 3 of fraction. It reaches 448, and has no infinity.
    ///
    /// ```
    /// # use gpu_core::f8e4m3;
    /// assert_eq!([0.3, 1e9].map(|x| f8e4m3::from_f32(x).to_f32()), [0.3125, 448.0]);
    /// ```
    f8e4m3, fraction: 3, max: 0x7e, infinity: None
}

float8! {
    /// A float with 5 bits of exponent and 2 of fraction. It reaches 57,344.
    f8e5m2, fraction: 2, max: 0x7b, infinity: Some(0x7c)
}

const SIGN: u8 = 0x80;

/// Any other magnitude above `max` is not a number.
struct Format {
    fraction: i32,
    max: u8,
    infinity: Option<u8>,
}

impl Format {
    /// The exponent of the smallest normal numbers, whose spacing the subnormal ones share.
    fn least_exponent(&self) -> i32 {
        2 - (1 << (6 - self.fraction))
    }

    fn spacing(&self, exponent: i32) -> f32 {
        f32::from_bits(((127 + exponent - self.fraction) << 23).cast_unsigned())
    }

    fn widen(&self, bits: u8) -> f32 {
        let magnitude = match bits & !SIGN {
            bits if Some(bits) == self.infinity => f32::INFINITY,
            bits if bits > self.max => f32::NAN,
            bits => {
                let doublings = (i32::from(bits >> self.fraction) - 1).max(0);
                let steps = i32::from(bits) - (doublings << self.fraction);
                steps as f32 * self.spacing(self.least_exponent() + doublings)
            }
        };
        if bits & SIGN == 0 {
            magnitude
        } else {
            -magnitude
        }
    }

    fn narrow(&self, value: f32) -> u8 {
        if value.is_nan() {
            return !SIGN;
        }
        let magnitude = value.abs().min(self.widen(self.max));
        let exponent = ((magnitude.to_bits() >> 23).cast_signed() - 127).max(self.least_exponent());
        // Rounding up to the next power of two carries into the exponent's bits.
        let steps = (magnitude / self.spacing(exponent)).round_ties_even() as i32;
        let bits = ((exponent - self.least_exponent()) << self.fraction) + steps;
        bits as u8 | if value.is_sign_negative() { SIGN } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bits_mean_what_the_formats_say() {
        let values = [0x01, 0x08, 0x38, 0xb9, 0x7e].map(|bits| f8e4m3::from_bits(bits).to_f32());
        assert_eq!(values, [1.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 448.0]);
        assert!(f8e4m3::from_bits(0x7f).to_f32().is_nan());
        // The other format is the upper half of an `f16`.
        for bits in 0..=u8::MAX {
            let ours = f8e5m2::from_bits(bits).to_f32();
            let theirs = half::f16::from_bits(u16::from(bits) << 8).to_f32();
            assert!(ours == theirs || (ours.is_nan() && theirs.is_nan()));
        }
    }

    #[test]
    fn a_value_rounds_to_the_nearest_with_ties_to_even_and_saturates() {
        for format in [f8e4m3::FORMAT, f8e5m2::FORMAT] {
            for below in 0..format.max {
                let (low, high) = (format.widen(below), format.widen(below + 1));
                let middle = low.midpoint(high);
                let inputs = [low, middle.next_down(), middle, middle.next_up(), -high];
                let expected = [
                    below,
                    below,
                    below + below % 2,
                    below + 1,
                    (below + 1) | SIGN,
                ];
                assert_eq!(inputs.map(|value| format.narrow(value)), expected);
            }
            assert_eq!(format.narrow(f32::INFINITY), format.max);
            assert!(format.widen(format.narrow(f32::NAN)).is_nan());
        }
    }
}
