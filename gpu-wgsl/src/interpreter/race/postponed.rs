//! Loads from workgroup memory that are not in its history yet.
//!
//! A tiled kernel fills that memory, passes a barrier, and then only reads it until the next. Such
//! loads conflict with nothing earlier, and matter only if a store does come before that barrier.

use std::ops::Range;

use crate::interpreter::memory::Offsets;

/// The most offsets that are kept.
const MOST_WORDS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Postponed {
    loads: Vec<Load>,
    /// Rows of [`Offsets::dynamic`].
    rows: Vec<u32>,
}

struct Load {
    site: usize,
    lanes: Range<usize>,
    base: usize,
    row: Option<Range<usize>>,
}

impl Postponed {
    pub fn is_full(&self) -> bool {
        self.rows.len() + self.loads.len() > MOST_WORDS
    }

    pub fn push(&mut self, site: usize, offsets: Offsets<'_>, lanes: Range<usize>) {
        let row = offsets.dynamic.map(|row| {
            // The scalars of one vector share a row.
            if !self.rows.ends_with(row) {
                self.rows.extend_from_slice(row);
            }
            self.rows.len() - row.len()..self.rows.len()
        });
        self.loads.push(Load {
            site,
            lanes,
            base: offsets.base,
            row,
        });
    }

    /// The site, the offsets and the invocations of each.
    pub fn iter(&self) -> impl Iterator<Item = (usize, Offsets<'_>, Range<usize>)> {
        self.loads.iter().map(|load| {
            let offsets = Offsets {
                base: load.base,
                dynamic: load.row.clone().map(|row| &self.rows[row]),
            };
            (load.site, offsets, load.lanes.clone())
        })
    }

    pub fn clear(&mut self) {
        self.loads.clear();
        self.rows.clear();
    }
}
