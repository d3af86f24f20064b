//! Seeded choices.

use std::ops::Range;

/// SplitMix64. It lives here so that no update of a dependency changes what a seed replays.
#[derive(Clone, Debug)]
pub struct Dice(u64);

impl Dice {
    /// Dice for different `purposes` are unrelated, though they share a seed.
    pub fn new(seed: u64, purpose: u64) -> Self {
        Self(Self(seed).roll() ^ purpose)
    }

    /// Any number.
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut x = self.0;
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    /// A number under `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.roll()) * bound as u128) >> 64) as usize
    }

    /// True in `chance` rolls of a hundred.
    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// A way to visit each number of a range once. It steps around the next power of two.
#[derive(Clone, Copy)]
pub(super) struct Order {
    first: usize,
    /// Odd, so that it reaches every number.
    step: usize,
}

impl Order {
    pub const RISING: Self = Self { first: 0, step: 1 };

    pub fn drawn(dice: &mut Dice) -> Self {
        Self {
            first: dice.roll() as u32 as usize,
            step: dice.roll() as u32 as usize | 1,
        }
    }

    #[inline(always)]
    pub fn each(self, range: Range<usize>, mut visit: impl FnMut(usize)) {
        let count = range.len();
        let last = count.next_power_of_two() - 1;
        let (first, step) = (self.first & last, self.step & last | 1);
        let mut at = first;
        loop {
            if at < count {
                visit(range.start + at);
            }
            at = (at + step) & last;
            if at == first {
                return;
            }
        }
    }
}
