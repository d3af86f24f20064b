//! The choices that real hardware makes by chance.

use std::fmt;
use std::str::FromStr;

use gpu_core::Error;
use gpu_wgsl::interpreter::Dice;

/// When queued work runs, which of the simulator's threads goes next, and how kernels run.
///
/// It prints and parses as `latest`, `earliest` or `random:SEED`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// Work runs only when the host cannot go on without it, and a thread runs until it blocks.
    Latest,
    /// Work runs as it is queued, and threads take turns at every call.
    Earliest,
    /// Both are drawn from this seed. So is the order of a WGSL kernel's invocations, the size of
    /// its subgroups, and whether it rounds `a * b + c` once or twice.
    Random(u64),
}

impl Schedule {
    pub(crate) fn seed(self) -> u64 {
        match self {
            Self::Random(seed) => seed,
            _ => 0,
        }
    }

    /// Dice for different `purposes` are unrelated, though they share a schedule.
    pub(crate) fn dice(self, purpose: u64) -> Dice {
        Dice::new(self.seed(), purpose)
    }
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
