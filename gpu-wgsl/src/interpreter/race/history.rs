//! The accesses that a later one could conflict with.

use super::clock::{Present, Stamp};

pub(in crate::interpreter) struct Conflict {
    pub earlier: Stamp,
    pub earlier_wrote: bool,
}

/// For each scalar of some memory, its last write and two reads that nothing has superseded.
///
/// Two are enough: a later write by one invocation is unordered with at least one of them.
pub(in crate::interpreter) struct History {
    /// Plain integers, so that the allocator gives untouched pages for nothing.
    cells: Vec<[u64; 3]>,
    shift: u32,
}

impl History {
    /// No two scalars start within the same `granule` bytes. `None` if the host has no room.
    pub fn new(bytes: usize, granule: usize) -> Option<Self> {
        Some(Self {
            cells: bytemuck::try_zeroed_vec(bytes.div_ceil(granule)).ok()?,
            shift: granule.ilog2(),
        })
    }

    #[inline]
    pub(super) fn read(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Result<(), Conflict> {
        let earlier = Stamp(self.cells[offset >> self.shift][0]);
        if !present.follows(earlier, lane) {
            return Err(Conflict {
                earlier,
                earlier_wrote: true,
            });
        }
        self.note_read(offset, lane, present);
        Ok(())
    }

    /// For a read that is known to follow the last write.
    #[inline]
    pub(super) fn note_read(&mut self, offset: usize, lane: usize, present: &Present<'_>) {
        let [_, first, second] = &mut self.cells[offset >> self.shift];
        if present.follows(Stamp(*first), lane) {
            *first = present.stamp(lane).0;
        } else if !present.same_subgroup(Stamp(*first), lane)
            || present.follows(Stamp(*second), lane)
        {
            // Readers in two subgroups are the better witnesses: no subgroup barrier covers both.
            *second = present.stamp(lane).0;
        }
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Result<(), Conflict> {
        let cell = &mut self.cells[offset >> self.shift];
        let is_unordered = |&earlier: &u64| !present.follows(Stamp(earlier), lane);
        if let Some(index) = cell.iter().position(is_unordered) {
            return Err(Conflict {
                earlier: Stamp(cell[index]),
                earlier_wrote: index == 0,
            });
        }
        *cell = [present.stamp(lane).0, 0, 0];
        Ok(())
    }
}

#[test]
fn a_history_that_the_host_has_no_room_for_is_refused() {
    assert!(History::new(isize::MAX as usize / 8, 4).is_none());
}
