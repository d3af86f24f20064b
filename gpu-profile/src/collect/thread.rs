//! Each thread's own ranges. Opening one that it has opened before takes no shared lock and writes
//! nothing that another thread writes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpu_core::backend::RangeInfo;

use super::clock::Ticks;
use super::collector::Collector;
use super::listing::{Listed, Listing};
use super::tree::{ROOT, RangeId, Row, shortened};

/// How many constant names of a range's children are found by their address.
const BY_ADDRESS: usize = 16;

/// How many ranges are found by a quick hash of their parent and name.
const RECENT: usize = 256;

/// The place of a name in `Ranges::recent`. Names that collide only cost a look in the table.
#[inline]
fn recent_place(parent: usize, name: &str) -> usize {
    let tail = name.bytes().rev().take(16);
    let hash = tail.fold(parent as u64, |hash, byte| {
        hash.rotate_left(7) ^ u64::from(byte)
    });
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT.ilog2())) as usize
}

/// The calls of one range.
#[derive(Clone, Default)]
pub(super) struct Totals {
    pub calls: u64,
    pub ticks: Ticks,
    /// The part of `ticks` that went on measuring.
    pub overhead: Duration,
    /// The calls that the timeline lacks.
    pub unlisted: u64,
    /// The latest of each, with when it was given.
    pub color: Option<(Ticks, i64)>,
    pub value: Option<(Ticks, i64)>,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.ticks = self.ticks.saturating_add(other.ticks);
        self.overhead += other.overhead;
        self.unlisted += other.unlisted;
        self.color = self.color.max(other.color);
        self.value = self.value.max(other.value);
    }
}

/// [`Totals`] that one thread writes and any may read.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Tally {
    calls: AtomicU64,
    /// Twice the sum of all ends less all starts, plus one while a call is open. It is one word so
    /// that a reader never sees half of a call's end.
    balance: AtomicI64,
    overhead: AtomicU64,
    unlisted: AtomicU64,
    color: Latest,
    value: Latest,
}

#[derive(Default)]
struct Latest {
    /// One more than when it was given, or zero.
    when: AtomicI64,
    what: AtomicI64,
}

impl Latest {
    #[inline]
    fn set(&self, now: Ticks, what: Option<i64>) {
        if let Some(what) = what {
            self.what.store(what, Relaxed);
            self.when.store(now.max(0) + 1, Relaxed);
        }
    }

    fn get(&self) -> Option<(Ticks, i64)> {
        let when = self.when.load(Relaxed);
        (when > 0).then(|| (when - 1, self.what.load(Relaxed)))
    }
}

/// With one writer, this needs no locked instruction.
#[inline]
fn raise(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}

impl Tally {
    #[inline]
    fn shift(&self, by: Ticks) {
        let balance = self.balance.load(Relaxed);
        self.balance.store(balance.wrapping_add(by), Relaxed);
    }

    pub fn read(&self, now: Ticks) -> Totals {
        let balance = self.balance.load(Relaxed);
        Totals {
            calls: self.calls.load(Relaxed),
            ticks: ((balance >> 1) + (balance & 1) * now).max(0),
            overhead: Duration::from_nanos(self.overhead.load(Relaxed)),
            unlisted: self.unlisted.load(Relaxed),
            color: self.color.get(),
            value: self.value.get(),
        }
    }
}

/// A range that the thread has opened.
#[derive(Default)]
struct Known {
    id: RangeId,
    /// An index of `Ranges::known`.
    parent: Option<usize>,
    /// A copy, as the tree's may share a cache line with what another thread writes.
    name: Box<str>,
    tally: Arc<Tally>,
    /// Its children, as indices of `Ranges::known`.
    by_address: Vec<(&'static str, usize)>,
    by_name: HashMap<Arc<str>, usize>,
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
    /// Indices of `known`, each at the [`recent_place`] of its name.
    recent: [u32; RECENT],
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
        recent: [0; RECENT],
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
        let by_address = info.constant.filter(|_| hidden == 0).and_then(|name| {
            let mut children = self.known[range].by_address.iter();
            Some(children.find(|child| std::ptr::eq(child.0, name))?.1)
        });
        let Some(range) = by_address.or_else(|| self.child(collector, info)) else {
            self.open[depth].hidden += 1;
            return;
        };
        let (tally, start) = (&self.known[range].tally, collector.clock.ticks());
        raise(&tally.calls, 1);
        tally.shift(1 - 2 * start);
        tally.color.set(start, info.color.map(i64::from));
        tally.value.set(start, info.value);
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
        let name = shortened(info.name);
        let place = recent_place(range, name);
        let recent = Some(self.recent[place] as usize).filter(|&child| {
            let child = &self.known[child];
            child.parent == Some(range) && *child.name == *name
        });
        let child = match recent.or_else(|| self.known[range].by_name.get(name).copied()) {
            Some(child) if hidden == 0 => child,
            _ => {
                let mut ledger = collector.ledger();
                let row = match hidden {
                    0 => ledger.tree.child(self.known[range].id, name),
                    _ => Row::None,
                };
                ledger.dropped.names += u64::from(!matches!(row, Row::Own(_)));
                let (Row::Own(id) | Row::Others(id)) = row else {
                    return None;
                };
                let (node, next) = (&mut ledger.tree[id], self.known.len());
                let entry = self.known[range].by_name.entry(node.name.clone());
                let child = *entry.or_insert(next);
                if child == next {
                    let known = Known {
                        id,
                        parent: Some(range),
                        name: Box::from(&*node.name),
                        ..Known::default()
                    };
                    node.tallies.push(known.tally.clone());
                    self.known.push(known);
                }
                if matches!(row, Row::Others(_)) {
                    return Some(child);
                }
                child
            }
        };
        self.recent[place] = child as u32;
        let by_address = &mut self.known[range].by_address;
        if let Some(name) = info.constant.filter(|_| by_address.len() < BY_ADDRESS) {
            by_address.push((name, child));
        }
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
        known.tally.shift(2 * end - 1);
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
            raise(&known.tally.unlisted, 1);
        }
        self.open.pop();
    }

    #[cold]
    fn list_in_a_new_block(&mut self, collector: &Collector, call: Listed) {
        let timeline = &mut collector.ledger().timeline;
        if !timeline.list(&mut self.track, &mut self.listing, call) {
            collector.stop_listing_ranges();
        }
    }

    /// Takes time that went on measuring out of the open ranges, and gives all that the thread has
    /// lost so far.
    pub fn discount(&self, time: Duration) -> Duration {
        for call in &self.open {
            let tally = &self.known[call.range].tally;
            raise(&tally.overhead, time.as_nanos() as u64);
        }
        Duration::from_nanos(self.known[0].tally.overhead.load(Relaxed))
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
