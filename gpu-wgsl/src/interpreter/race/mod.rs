//! Finds data races between invocations.
//!
//! WGSL's atomics are relaxed, so only two things order accesses: being in one invocation, and a
//! barrier of the right address space in one workgroup. Time ticks at every barrier and workgroup,
//! so whether an earlier access is ordered before the present one takes two comparisons, and the
//! answer does not depend on the order in which the interpreter happened to run them.

mod clock;
mod history;

use std::ops::Range;

use naga::Barrier;

use super::code::Space;
use super::mask::Active;
use super::memory::{Cause, Offsets, Violation};
use clock::Clock;
pub(super) use clock::{SITE_BITS, Stamp};
pub(super) use history::{Conflict, History};

/// The most offsets that [`Postponed`] keeps.
const POSTPONED_WORDS: usize = 1 << 16;

pub(super) struct Races {
    clock: Clock,
    /// `None` for an argument that the kernel cannot write.
    arguments: Vec<Option<History>>,
    workgroup: History,
    /// Whether workgroup memory has been written since the last barrier that orders it.
    is_written: bool,
    postponed: Postponed,
}

/// Reads of workgroup memory that are not in its history yet.
///
/// A tiled kernel fills that memory, passes a barrier, and then only reads it until the next. Such
/// reads conflict with nothing earlier, and matter only if a write does come before that barrier.
#[derive(Default)]
struct Postponed {
    reads: Vec<Read>,
    /// Rows of [`Offsets::dynamic`].
    rows: Vec<u32>,
}

struct Read {
    site: usize,
    lanes: Range<usize>,
    base: usize,
    row: Option<Range<usize>>,
}

impl Postponed {
    fn push(&mut self, site: usize, offsets: Offsets<'_>, lanes: Range<usize>) {
        let row = offsets.dynamic.map(|row| {
            // The scalars of one vector share a row.
            if !self.rows.ends_with(row) {
                self.rows.extend_from_slice(row);
            }
            self.rows.len() - row.len()..self.rows.len()
        });
        self.reads.push(Read {
            site,
            lanes,
            base: offsets.base,
            row,
        });
    }

    fn clear(&mut self) {
        self.reads.clear();
        self.rows.clear();
    }
}

impl Races {
    pub fn new(
        arguments: Vec<Option<History>>,
        workgroup: History,
        lanes: usize,
        subgroup_size: u32,
    ) -> Self {
        Self {
            clock: Clock::new(lanes, subgroup_size),
            arguments,
            workgroup,
            is_written: false,
            postponed: Postponed::default(),
        }
    }

    pub fn start_workgroup(&mut self) {
        self.clock.start_workgroup();
        self.order_workgroup_memory();
    }

    /// All of `active` pass `barrier`. Unless it is a subgroup's, they are the whole workgroup.
    pub fn barrier(&mut self, barrier: Barrier, active: &Active) {
        if barrier.contains(Barrier::SUB_GROUP) {
            self.catch_up();
            self.clock.subgroup_barrier(active);
        } else if barrier.contains(Barrier::STORAGE) {
            self.catch_up();
            self.clock.storage_barrier();
        } else {
            self.order_workgroup_memory();
        }
    }

    fn order_workgroup_memory(&mut self) {
        self.clock.workgroup_barrier();
        self.postponed.clear();
        self.is_written = false;
    }

    /// The number, in the order of running, of the workgroup that made an access.
    pub fn workgroup_of(&self, access: Stamp) -> u64 {
        self.clock.workgroup_of(access)
    }

    /// Checks and notes an access by each of `active`, made by the instruction at `site`.
    pub fn access(
        &mut self,
        site: usize,
        space: Space,
        offsets: Offsets<'_>,
        writes: bool,
        active: &Active,
    ) -> Result<(), Violation> {
        let history = match space {
            Space::Argument(index) => match &mut self.arguments[index] {
                Some(history) => history,
                None => return Ok(()),
            },
            Space::Workgroup if !writes && !self.is_written && active.is_dense() => {
                if self.postponed.rows.len() + self.postponed.reads.len() > POSTPONED_WORDS {
                    self.catch_up();
                }
                self.postponed.push(site, offsets, active.span.clone());
                return Ok(());
            }
            Space::Workgroup => {
                if writes {
                    self.catch_up();
                    self.is_written = true;
                }
                &mut self.workgroup
            }
        };
        let present = self.clock.view(site, space);
        active.try_each(|lane| {
            let offset = offsets.at(lane);
            let outcome = if writes {
                history.write(offset, lane, &present)
            } else {
                history.read(offset, lane, &present)
            };
            outcome.map_err(|conflict| Violation {
                lane,
                offset,
                cause: Cause::Race { conflict, writes },
            })
        })
    }

    /// Puts the postponed reads in the history. The clock has not ticked since they were made.
    fn catch_up(&mut self) {
        for read in &self.postponed.reads {
            let present = self.clock.view(read.site, Space::Workgroup);
            let offsets = Offsets {
                base: read.base,
                dynamic: read.row.clone().map(|row| &self.postponed.rows[row]),
            };
            for lane in read.lanes.clone() {
                self.workgroup.note_read(offsets.at(lane), lane, &present);
            }
        }
        self.postponed.clear();
    }
}
