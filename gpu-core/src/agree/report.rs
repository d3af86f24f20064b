//! The words for who has done what, in the errors of collectives.

use std::collections::BTreeMap;
use std::fmt;

use smallvec::SmallVec;

/// How many ranks of a set are named.
pub(crate) const NAMED_RANKS: usize = 8;

/// How many groups of ranks a report shows.
const SHOWN: usize = 4;

/// A set of ranks, of which only the lowest are kept by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Ranks {
    /// Ascending.
    pub lowest: SmallVec<[usize; NAMED_RANKS]>,
    pub count: usize,
}

impl Ranks {
    fn name(&mut self, rank: usize) {
        let at = self.lowest.partition_point(|&other| other < rank);
        if at < NAMED_RANKS {
            self.lowest.truncate(NAMED_RANKS - 1);
            self.lowest.insert(at, rank);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        other.lowest.iter().for_each(|&rank| self.name(rank));
    }
}

impl FromIterator<usize> for Ranks {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut set = Self::default();
        for rank in ranks {
            set.count += 1;
            set.name(rank);
        }
        set
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.lowest.iter().map(usize::to_string).collect();
        write!(
            f,
            "{} {}",
            if self.count == 1 { "rank" } else { "ranks" },
            names.join(", ")
        )?;
        if self.count > names.len() {
            write!(f, " and {} more", self.count - names.len())?;
        }
        Ok(())
    }
}

/// How far one rank has got.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Progress {
    /// The collective rounds that it has called.
    pub called: u64,
    /// If a stream has yet to get to its next round, the first collective round that this holds up.
    pub held_at: Option<u64>,
    /// Its last calls, a line each, oldest first.
    pub last_calls: String,
}

/// The last calls of all ranks, with those that are furthest behind first.
pub(crate) fn last_calls<'a>(ranks: impl IntoIterator<Item = (usize, &'a Progress)>) -> String {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (rank, progress) in ranks {
        alike
            .entry((progress.called, &progress.last_calls))
            .or_default()
            .push(rank);
    }
    let mut text = String::new();
    for ((_, calls), ranks) in alike.iter().take(SHOWN) {
        let calls = if calls.is_empty() { "none" } else { calls };
        text += &format!(
            "\nlast calls of {}:\n  {}",
            Ranks::from_iter(ranks.iter().copied()),
            calls.replace('\n', "\n  ")
        );
    }
    if alike.len() > SHOWN {
        text += "\nthe other ranks are further on";
    }
    text
}
