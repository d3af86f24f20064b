//! Tells the profiler which rank this process is, for the names of its files.

use gpu_core::internal::inventory;
use gpu_core::internal::profiler::RankSource;

use crate::Placement;

fn rank_and_size() -> Option<(usize, usize)> {
    let placement = Placement::from_settings().ok()?;
    (placement.size > 1).then_some((placement.rank, placement.size))
}

inventory::submit! { RankSource(rank_and_size) }
