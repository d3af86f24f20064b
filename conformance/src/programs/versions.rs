//! The model of an interval store, which is small so that versions are freed under queued work.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_core::ErrorKind;

use super::action::{Call, Place};
use super::model::Model;

pub(super) const INTERVALS: [Range<u8>; 3] = [0..10, 10..20, 22..32];
pub(super) const LIMIT: usize = 2;
pub(super) const TABLE_LEN: u8 = 16;

/// What the version that begins at `start` holds.
pub(super) fn table(start: u8) -> Vec<u8> {
    (start..start + TABLE_LEN).collect()
}

/// Versions are known by the starts of their intervals.
#[derive(Clone, Default)]
pub(super) struct Store {
    /// The one that was asked for last comes last.
    live: Vec<u8>,
    pub handles: BTreeMap<usize, u8>,
    produced: u64,
}

impl Store {
    fn at(&mut self, key: u8) -> Result<u8, ErrorKind> {
        let interval = INTERVALS.into_iter().find(|it| it.contains(&key));
        let start = interval.ok_or(ErrorKind::InvalidArgument)?.start;
        if !self.live.contains(&start) {
            if self.live.len() == LIMIT {
                let is_idle = |live: &u8| !self.handles.values().any(|held| held == live);
                let oldest = self.live.iter().position(is_idle);
                self.live.remove(oldest.ok_or(ErrorKind::Timeout)?);
            }
            self.produced += 1;
        }
        self.live.retain(|&live| live != start);
        self.live.push(start);
        Ok(start)
    }
}

impl Model {
    /// Copies from the version that `choice` picks, and mostly drops that at once, as programs do.
    pub fn copy_from_version(&mut self, s: usize, mut to: Place, choice: u8) -> Option<()> {
        let (v, key) = (self.next(), choice % 32);
        let found = self.store.at(key);
        let produced = self.store.produced;
        self.emit(Call::At { v, key, produced }, found.err())?;
        self.store.handles.insert(v, found.ok()?);

        to.range.end = to.range.end.min(to.range.start + usize::from(TABLE_LEN));
        let call = Call::FromVersion {
            s,
            v,
            to: to.clone(),
        };
        if self.queue(s, call, None, Some(&to)).is_some() {
            self.set(&to, table(found.ok()?));
        }
        (choice < 160).then(|| self.drop_version(v))?
    }

    pub fn drop_version(&mut self, v: usize) -> Option<()> {
        self.store.handles.remove(&v);
        self.emit(Call::DropVersion { v }, None)
    }
}
