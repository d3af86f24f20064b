//! Each thread's own ranges. Opening one that it has opened before takes no shared lock and writes
//! nothing that another thread writes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::fast::RandomState;
use gpu_core::backend::RangeInfo;

use super::clock::Ticks;
use super::collector::Collector;
use super::listing::{Listed, Listing};
use super::recent::{Key, Recent};
use super::tally::Tally;
use super::tree::{ROOT, RangeId, Row, shortened};

/// A range that the thread has opened.
#[derive(Default)]
struct Known {
    id: RangeId,
    tally: Arc<Tally>,
    /// Its children, as indices of `Ranges::known`. The names are copies, as the tree's may share a
    /// cache line with what another thread writes.
    children: HashMap<Box<str>, usize, RandomState>,
}

struct Call {
    /// An index of `Ranges::known`.
    range: usize,
    start: Ticks,
    value: Option<i64>,
    /// The calls open inside it that have no row.
    hidden: usize,
}

pub(super) struct Ranges {
    /// The number of the collector, or zero.
    number: u64,
    collector: Weak<Collector>,
    /// The root comes first, in both.
    known: Vec<Known>,
    open: Vec<Call>,
    recent: Recent,
    listing: Option<Arc<Listing>>,
    /// The thread's track in the timeline.
    pub track: Option<usize>,
}

thread_local! {
    static RANGES: RefCell<Ranges> = const { RefCell::new(Ranges::NONE) };
}

/// Does nothing for a collector that a later one has replaced, or once the thread is being torn down.
#[inline]
pub(super) fn with_ranges<R>(collector: &Collector, f: impl FnOnce(&mut Ranges) -> R) -> Option<R> {
    let call = |ranges: &RefCell<Ranges>| {
        let mut ranges = ranges.try_borrow_mut().ok()?;
        (ranges.number == collector.number || ranges.renew(collector)).then(|| f(&mut ranges))
    };
    RANGES.try_with(call).ok().flatten()
}

impl Ranges {
    const NONE: Self = Self {
        number: 0,
        collector: Weak::new(),
        known: Vec::new(),
        open: Vec::new(),
        recent: Recent::EMPTY,
        listing: None,
        track: None,
    };

    #[cold]
    fn renew(&mut self, collector: &Collector) -> bool {
        if self.number > collector.number {
            return false;
        }
        *self = Self::NONE;
        (self.number, self.collector) = (collector.number, collector.this.clone());
        self.known.push(Known::default());
        self.open.push(Call {
            range: 0,
            start: 0,
            value: None,
            hidden: 0,
        });
        true
    }

    pub fn innermost(&self) -> RangeId {
        (self.open.last()).map_or(ROOT, |call| self.known[call.range].id)
    }

    #[inline]
    pub fn push(&mut self, collector: &Collector, info: &RangeInfo<'_>) {
        let depth = self.open.len() - 1;
        let Call { range, hidden, .. } = self.open[depth];
        let recent = Key::new(range, info).and_then(|key| self.recent.get(key));
        let Some(range) = (recent.filter(|_| hidden == 0)).or_else(|| self.child(collector, info))
        else {
            self.open[depth].hidden += 1;
            return;
        };
        let start = collector.clock.ticks();
        self.known[range].tally.open(start, info);
        self.open.push(Call {
            range,
            start,
            value: info.value,
            hidden: 0,
        });
    }

    /// The innermost range's child of this name, or `None` if it gets no row.
    #[inline(never)]
    fn child(&mut self, collector: &Collector, info: &RangeInfo<'_>) -> Option<usize> {
        let &Call { range, hidden, .. } = self.open.last()?;
        let find = |this: &Self| {
            this.known[range]
                .children
                .get(shortened(info.name))
                .copied()
        };
        let child = match find(self) {
            Some(child) if hidden == 0 => child,
            _ => {
                let child = self.new_child(collector, info)?;
                // A name with no row of its own is counted as dropped each time.
                if find(self).is_none() {
                    return Some(child);
                }
                child
            }
        };
        if let Some(key) = Key::new(range, info) {
            self.recent.insert(key, child);
        }
        Some(child)
    }

    /// Asks the tree for it.
    #[cold]
    fn new_child(&mut self, collector: &Collector, info: &RangeInfo<'_>) -> Option<usize> {
        let &Call { range, hidden, .. } = self.open.last()?;
        let mut ledger = collector.ledger();
        let row = match hidden {
            0 => ledger.tree.child(self.known[range].id, info.name),
            _ => Row::None,
        };
        ledger.dropped.names += u64::from(!matches!(row, Row::Own(_)));
        let (Row::Own(id) | Row::Others(id)) = row else {
            return None;
        };
        let node = &mut ledger.tree[id];
        if let Some(&others) = self.known[range].children.get(&*node.name) {
            return Some(others);
        }
        let (known, name) = (
            Known {
                id,
                ..Known::default()
            },
            Box::from(&*node.name),
        );
        node.tallies.push(known.tally.clone());
        drop(ledger);
        let child = self.known.len();
        self.known[range].children.insert(name, child);
        self.known.push(known);
        Some(child)
    }

    #[inline]
    pub fn pop(&mut self, collector: &Collector) {
        let call = match &mut self.open[..] {
            [.., call] if call.hidden > 0 => return call.hidden -= 1,
            [_, .., call] => call,
            _ => return,
        };
        let (known, end) = (&self.known[call.range], collector.clock.ticks());
        known.tally.close(end);
        if collector.lists_ranges() {
            let call = Listed {
                range: known.id,
                start: call.start,
                end,
                value: call.value,
            };
            if !(self.listing.as_ref()).is_some_and(|listing| listing.add(call)) {
                self.list_in_a_new_block(collector, call);
            }
        } else {
            known.tally.unlist();
        }
        self.open.pop();
    }

    #[cold]
    fn list_in_a_new_block(&mut self, collector: &Collector, call: Listed) {
        let listing = self.listing.get_or_insert_with(|| Arc::new(Listing::new()));
        let timeline = &mut collector.ledger().timeline;
        if !timeline.list(&mut self.track, listing, call) {
            collector.stop_listing_ranges();
        }
    }

    /// Takes time that went on measuring out of the open ranges, and gives all that the thread has
    /// lost so far.
    pub fn discount(&self, time: Duration) -> Duration {
        for call in &self.open {
            self.known[call.range].tally.discount(time);
        }
        self.known[0].tally.read(0).overhead
    }
}

impl Drop for Ranges {
    fn drop(&mut self) {
        let Some(collector) = self.collector.upgrade() else {
            return;
        };
        while let [_, .., call] = &mut self.open[..] {
            call.hidden = 0;
            self.pop(&collector);
        }
        let mut ledger = collector.ledger();
        if let Some(listing) = &self.listing {
            ledger.timeline.settle(listing);
        }
        for Known { id, tally, .. } in &self.known[1..] {
            let node = &mut ledger.tree[*id];
            node.closed.add(&tally.read(0));
            node.tallies.retain(|other| !Arc::ptr_eq(other, tally));
        }
    }
}
