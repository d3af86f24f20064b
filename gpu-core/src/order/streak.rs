//! A run of accesses to a whole buffer by one stream, which need no look at its history.
//!
//! Once a stream is ordered after all that conflicts, it stays so until another stream, or a slice,
//! touches the buffer. Meanwhile only its last read and last write are noted, here, and they go into
//! the history when someone next looks at it.

use std::panic::Location;

use super::history::Record;
use super::{Clock, History, LaneId, Point};
use crate::backend::Access;

#[derive(Clone, Copy)]
struct Note {
    seq: u64,
    what: &'static str,
    location: &'static Location<'static>,
}

#[derive(Default)]
pub(crate) struct Streak {
    /// The stream that may read and the one that may write, by their ids. Zero is none.
    admits: [u64; 2],
    lane: LaneId,
    last: [Option<Note>; 2],
}

impl Streak {
    /// A streak of `stream`, which is ordered after all that `access` conflicts with.
    pub(super) fn new(stream: u64, lane: LaneId, access: Access) -> Self {
        let writer = if access == Access::Write { stream } else { 0 };
        Self {
            admits: [stream, writer],
            lane,
            last: [None; 2],
        }
    }

    #[inline(always)]
    pub(super) fn admits(&self, stream: u64, access: Access) -> bool {
        self.admits[access as usize] == stream
    }

    #[inline(always)]
    pub(super) fn note(
        &mut self,
        access: Access,
        seq: u64,
        what: &'static str,
        location: &'static Location<'static>,
    ) {
        self.last[access as usize] = Some(Note {
            seq,
            what,
            location,
        });
    }

    /// Ends the streak, and brings the history of the buffer's `bytes` bytes up to date.
    #[inline]
    pub fn end(&mut self, history: &mut History, bytes: usize) {
        if self.admits[0] == 0 {
            return;
        }
        let Self {
            lane,
            last: [read, write],
            ..
        } = std::mem::take(self);
        let read = read.filter(|read| write.is_none_or(|write| write.seq < read.seq));
        for (access, note) in [(Access::Write, write), (Access::Read, read)] {
            if let Some(Note {
                seq,
                what,
                location,
            }) = note
            {
                let record = Record {
                    point: Point { lane, seq },
                    what,
                    location,
                    declared: Clock::default(),
                };
                history.add(&(0..bytes), access, record);
            }
        }
    }
}
