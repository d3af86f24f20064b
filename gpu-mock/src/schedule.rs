//! The choices that real hardware makes by chance.

use std::fmt;
use std::str::FromStr;

use gpu_core::Error;

/// When queued work runs, and which of the simulator's threads goes next.
///
/// It prints and parses as `latest`, `earliest` or `random:SEED`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// Work runs only when the host cannot go on without it, and a thread runs until it blocks.
    Latest,
    /// Work runs as it is queued, and threads take turns at every call.
    Earliest,
    /// Both are drawn from this seed.
    Random(u64),
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("latest"),
            Self::Earliest => f.write_str("earliest"),
            Self::Random(seed) => write!(f, "random:{seed}"),
        }
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "latest" => Ok(Self::Latest),
            "earliest" => Ok(Self::Earliest),
            other => other
                .strip_prefix("random:")
                .and_then(|seed| seed.trim().parse().ok())
                .map(Self::Random)
                .ok_or_else(|| {
                    error!(
                        InvalidArgument,
                        "{text:?} is no schedule; use latest, earliest or random:SEED"
                    )
                }),
        }
    }
}

/// SplitMix64. It lives here so that no update of a dependency changes what a seed replays.
#[derive(Debug)]
pub(crate) struct Dice(u64);

impl Dice {
    /// Dice for different `purposes` are unrelated, though they share a schedule.
    pub fn new(schedule: Schedule, purpose: u64) -> Self {
        let seed = match schedule {
            Schedule::Random(seed) => seed,
            _ => 0,
        };
        Self(Self(seed).roll() ^ purpose)
    }

    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut x = self.0;
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.roll()) * bound as u128) >> 64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
