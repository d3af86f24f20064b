//! Random numbers that are the same on every rank and every machine.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Moves on as `count` calls of `bits` would.
    pub fn skip(&mut self, count: u64) {
        self.0 = self
            .0
            .wrapping_add(count.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    pub fn bits(&mut self) -> u64 {
        self.skip(1);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Uniform in `0.0..1.0`.
    pub fn fraction(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Uniform around zero, with this standard deviation.
    pub fn centred(&mut self, deviation: f32) -> f32 {
        (self.fraction() - 0.5) * 12f32.sqrt() * deviation
    }
}
