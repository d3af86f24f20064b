//! What can be known of a value without running the kernel.

use naga::{BinaryOperator, Scalar, ScalarKind};

/// Holds every integer and `bool` in a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub(crate) low: i64,
    pub(crate) high: i64,
    /// How many of the lowest bits are zero, up to 32.
    pub(crate) zeros: u32,
}

impl Interval {
    pub(crate) const ANY: Self = Self::new(i64::MIN, i64::MAX);

    pub(crate) const fn new(low: i64, high: i64) -> Self {
        let zeros = 0;
        Self { low, high, zeros }
    }

    pub(crate) fn exactly(value: i64) -> Self {
        Self::new(value, value).with_zeros(value.trailing_zeros())
    }

    /// All values of a type. Floats and 64-bit integers are not followed.
    pub(crate) fn of(scalar: Scalar) -> Self {
        let bits = 8 * u32::from(scalar.width);
        match scalar.kind {
            ScalarKind::Bool => Self::new(0, 1),
            ScalarKind::Uint if bits <= 32 => Self::new(0, (1 << bits) - 1),
            ScalarKind::Sint if bits <= 32 => Self::new(-1 << (bits - 1), (1 << (bits - 1)) - 1),
            _ => Self::ANY,
        }
    }

    fn with_zeros(self, zeros: u32) -> Self {
        let zeros = zeros.min(32);
        Self { zeros, ..self }
    }

    pub(crate) fn constant(self) -> Option<i64> {
        (self.low == self.high).then_some(self.low)
    }

    /// Whether it holds only indices of an array of this length.
    pub fn is_below(self, length: u32) -> bool {
        self.low >= 0 && self.high < length.into()
    }

    /// Whether it holds nothing below 1.
    pub fn is_positive(self) -> bool {
        self.low > 0
    }

    pub(crate) fn is_multiple_of(self, power_of_two: u32) -> bool {
        self.zeros >= power_of_two.ilog2()
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
            .with_zeros(self.zeros.min(other.zeros))
    }

    /// If the two have nothing in common the code never runs, and any answer is right.
    pub(crate) fn meet(self, other: Self) -> Self {
        let zeros = self.zeros.max(other.zeros);
        let (low, high) = (self.low.max(other.low), self.high.min(other.high));
        let high = high >> zeros << zeros;
        match low <= high {
            true => Self { low, high, zeros },
            false => other,
        }
    }

    /// What is left of the numbers once they have wrapped into a type.
    pub(crate) fn wrapped(self, scalar: Scalar) -> Self {
        let all = Self::of(scalar);
        if all == Self::ANY || scalar == Scalar::BOOL {
            all
        } else if all.low <= self.low && self.high <= all.high {
            self
        } else {
            all.with_zeros(self.zeros)
        }
    }

    /// The result of an operator on integers of up to 32 bits, before it wraps.
    pub(crate) fn apply(self, op: BinaryOperator, other: Self, scalar: Scalar) -> Self {
        use BinaryOperator as B;
        let (a, b) = (self, other);
        let common_zeros = a.zeros.min(b.zeros);
        let is_natural = a.low >= 0 && b.low >= 0;
        // A count is taken modulo the width.
        let bits = 8 * u32::from(scalar.width);
        let count = match b.is_below(bits) {
            true => b,
            false => Self::new(0, i64::from(bits) - 1),
        };
        match op {
            B::Add => Self::new(a.low + b.low, a.high + b.high).with_zeros(common_zeros),
            B::Subtract => Self::new(a.low - b.high, a.high - b.low).with_zeros(common_zeros),
            B::Multiply => a
                .corners(b, i64::saturating_mul)
                .with_zeros(a.zeros + b.zeros),
            B::ShiftLeft => (a.corners(count, |a, count| a.saturating_mul(1 << count)))
                .with_zeros(a.zeros + count.low as u32),
            B::ShiftRight => (a.corners(count, |a, count| a >> count))
                .with_zeros(a.zeros.saturating_sub(count.high as u32)),
            // Division by zero gives the dividend, and the remainder is then zero.
            B::Divide if b.low >= 0 => {
                let shift = b.constant().filter(|by| by.count_ones() == 1);
                (a.corners(b, |a, b| a / b.max(1)))
                    .with_zeros(shift.map_or(0, |by| a.zeros.saturating_sub(by.ilog2())))
            }
            B::Modulo if is_natural => {
                Self::new(0, a.high.min(b.high.max(1) - 1)).with_zeros(common_zeros)
            }
            B::And => {
                let masks = [a, b].into_iter().filter(|it| it.low >= 0);
                let high = masks.map(|it| it.high).min();
                (high.map_or(Self::ANY, |high| Self::new(0, high))).with_zeros(a.zeros.max(b.zeros))
            }
            B::InclusiveOr | B::ExclusiveOr if is_natural => {
                let ones = ((a.high | b.high) as u64 + 1).next_power_of_two() as i64 - 1;
                Self::new(0, ones.min(a.high + b.high)).with_zeros(common_zeros)
            }
            _ => Self::ANY,
        }
    }

    /// The result of a function that is monotonic in each operand.
    fn corners(self, other: Self, function: impl Fn(i64, i64) -> i64) -> Self {
        let sides = [self.low, self.high].map(|a| [other.low, other.high].map(|b| function(a, b)));
        let [[a, b], [c, d]] = sides;
        Self::new(a.min(b).min(c).min(d), a.max(b).max(c).max(d))
    }

    pub(crate) fn min(self, other: Self) -> Self {
        (self.corners(other, i64::min)).with_zeros(self.zeros.min(other.zeros))
    }

    pub(crate) fn max(self, other: Self) -> Self {
        (self.corners(other, i64::max)).with_zeros(self.zeros.min(other.zeros))
    }
}

/// How many of a value's lowest bits may differ among the threads of a warp that are active where it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Varies(u32);

impl Varies {
    pub const NEVER: Self = Self(0);
    /// As `local_invocation_index` does.
    pub const BY_LANE: Self = Self(5);
    pub const FREELY: Self = Self(64);

    /// How something that is computed from such a value varies.
    pub fn derived(self) -> Self {
        if self == Self::NEVER {
            self
        } else {
            Self::FREELY
        }
    }

    /// The most that numbers of one interval can differ.
    pub fn within(range: Interval) -> Self {
        Self(64 - (range.low ^ range.high).leading_zeros())
    }

    /// How `left op right` varies, for integers. With this, all threads leave
    /// `for (var i = lane; i < 64; i += 32)` in the same turn.
    pub fn of(op: BinaryOperator, left: Known, right: Known) -> Self {
        use BinaryOperator as B;
        let clears = |fixed: Known, other: Known| {
            fixed.varies == Self::NEVER && fixed.range.zeros >= other.varies.0
        };
        let is_aligned = clears(right, left);
        match op {
            B::Less | B::GreaterEqual | B::And if is_aligned => Self::NEVER,
            B::Divide if is_aligned && left.range.low >= 0 && right.range.low > 0 => Self::NEVER,
            B::Add | B::Subtract if is_aligned => left.varies,
            B::Add if clears(left, right) => right.varies,
            // An `i16` takes its count modulo 16.
            B::ShiftRight
                if right.varies == Self::NEVER
                    && right.range.is_below(16)
                    && left.varies.0 < 16 =>
            {
                Self(left.varies.0.saturating_sub(right.range.low as u32))
            }
            _ => left.varies.max(right.varies).derived(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Known {
    pub range: Interval,
    pub varies: Varies,
}

impl Known {
    pub const NOTHING: Self = Self {
        range: Interval::ANY,
        varies: Varies::FREELY,
    };

    pub fn uniform(range: Interval) -> Self {
        let varies = Varies::NEVER;
        Self { range, varies }
    }

    pub fn join(self, other: Self) -> Self {
        Self {
            range: self.range.join(other.range),
            varies: self.varies.max(other.varies),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// WGSL's operators on 16-bit integers, before the result wraps.
    fn compute(op: BinaryOperator, a: i64, b: i64) -> i64 {
        use BinaryOperator as B;
        match op {
            B::Add => a + b,
            B::Subtract => a - b,
            B::Multiply => a * b,
            B::Divide => a.checked_div(b).unwrap_or(a),
            B::Modulo => a.checked_rem(b).unwrap_or(0),
            B::ShiftLeft => a << (b & 15),
            B::ShiftRight => a >> (b & 15),
            B::And => a & b,
            B::InclusiveOr => a | b,
            _ => a ^ b,
        }
    }

    #[test]
    fn an_interval_holds_every_result_of_its_operator() {
        use BinaryOperator as B;
        #[rustfmt::skip]
        let operators = [
            B::Add, B::Subtract, B::Multiply, B::Divide, B::Modulo,
            B::ShiftLeft, B::ShiftRight, B::And, B::InclusiveOr, B::ExclusiveOr,
        ];
        for scalar in [Scalar::U16, Scalar::I16] {
            let wrap = |value: i64| match scalar.kind {
                ScalarKind::Uint => i64::from(value as u16),
                _ => i64::from(value as i16),
            };
            let edges = [0, 1, 3, 4, 12, 16, 255, 0x7FFF, 0x8000, -8, -1].map(wrap);
            let sets = Vec::from_iter(edges.iter().flat_map(|&a| edges.map(|b| [a, b])));
            let hull = |[a, b]: [i64; 2]| Interval::exactly(a).join(Interval::exactly(b));
            let pairs = sets.iter().flat_map(|&a| sets.iter().map(move |&b| (a, b)));
            for ((a, b), op) in pairs.flat_map(|pair| operators.map(|op| (pair, op))) {
                let range = hull(a).apply(op, hull(b), scalar).wrapped(scalar);
                let range = range.meet(Interval::of(scalar));
                for result in a.iter().flat_map(|&a| b.map(|b| wrap(compute(op, a, b)))) {
                    assert!(
                        (range.low..=range.high).contains(&result)
                            && result.trailing_zeros() >= range.zeros,
                        "{a:?} {op:?} {b:?} gives {result}, outside {range:?}"
                    );
                }
            }
        }
    }
}
