//! The driver calls whose records have yet to come, by correlation id.

use std::collections::BTreeMap;

/// The most calls whose records are awaited, which is far more than the driver queues.
const AWAITED: usize = 1 << 17;

/// For how many later ones a copy or a graph is kept after its first record, as it may have more.
const ANSWERED: usize = 1 << 12;

/// A driver call that queues work.
pub(super) struct Queued<T> {
    pub ticket: T,
    /// Whether it is the launch of one kernel, which has one record.
    pub is_launch: bool,
}

pub(super) struct Awaited<T> {
    /// The place of the latest call. Places are ids that do not wrap, so the first is the oldest.
    latest: i64,
    unanswered: BTreeMap<i64, Queued<T>>,
    answered: BTreeMap<i64, T>,
}

impl<T> Default for Awaited<T> {
    fn default() -> Self {
        Self {
            latest: 0,
            unanswered: BTreeMap::new(),
            answered: BTreeMap::new(),
        }
    }
}

impl<T: Clone> Awaited<T> {
    /// Ids have 32 bits and count driver calls, so they wrap within hours. This is the nearest place
    /// to the latest that has the id.
    fn place(&self, id: u32) -> i64 {
        self.latest + i64::from(id.wrapping_sub(self.latest as u32).cast_signed())
    }

    /// Gives the oldest call if that had to make room.
    pub fn add(&mut self, id: u32, call: Queued<T>) -> Option<Queued<T>> {
        self.latest = self.place(id);
        self.unanswered.insert(self.latest, call);
        (self.unanswered.len() > AWAITED).then(|| Some(self.unanswered.pop_first()?.1))?
    }

    pub fn cancel(&mut self, id: u32) {
        self.unanswered.remove(&self.place(id));
    }

    /// The ticket that a record with this id belongs to.
    pub fn answer(&mut self, id: u32) -> Option<T> {
        let place = self.place(id);
        let Some(call) = self.unanswered.remove(&place) else {
            return self.answered.get(&place).cloned();
        };
        if !call.is_launch {
            if self.answered.len() >= ANSWERED {
                self.answered.pop_first();
            }
            self.answered.insert(place, call.ticket.clone());
        }
        Some(call.ticket)
    }

    pub fn into_unanswered(self) -> impl Iterator<Item = Queued<T>> {
        self.unanswered.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// So many calls, whose tickets are their ids, up to the greatest id and then 0, 1 and 2.
    fn across_the_wrap(count: usize) -> impl Iterator<Item = u32> {
        (0..count as u32).rev().map(|back| 2u32.wrapping_sub(back))
    }

    fn queued(ticket: u32, is_launch: bool) -> Queued<u32> {
        Queued { ticket, is_launch }
    }

    #[test]
    fn a_launch_has_one_record_and_a_failed_call_none() {
        let mut awaited = Awaited::default();
        for id in [8, 7] {
            awaited.add(id, queued(id, true));
        }
        awaited.cancel(8);
        assert_eq!(
            [8, 7, 7].map(|id| awaited.answer(id)),
            [None, Some(7), None]
        );
    }

    #[test]
    fn recent_graphs_get_their_later_records_after_the_ids_wrap() {
        let mut awaited = Awaited::default();
        for id in across_the_wrap(2 * ANSWERED) {
            awaited.add(id, queued(id, false));
            assert_eq!(awaited.answer(id), Some(id));
        }
        assert_eq!(awaited.answered.len(), ANSWERED);
        assert!(across_the_wrap(ANSWERED).all(|id| awaited.answer(id) == Some(id)));
    }

    #[test]
    fn the_oldest_calls_make_room_after_the_ids_wrap() {
        let (mut awaited, ids) = (Awaited::default(), || across_the_wrap(AWAITED + 2));
        let lost = ids().filter_map(|id| Some(awaited.add(id, queued(id, true))?.ticket));
        assert_eq!(Vec::from_iter(lost), Vec::from_iter(ids().take(2)));
    }
}
