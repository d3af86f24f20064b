//! The tree of ranges. Its size is bounded, whatever the program calls them.

use std::collections::HashMap;
use std::sync::Arc;

use super::clock::{Scale, Ticks};
use super::tally::{Tally, Totals};
use crate::model::{Costs, MAX_DEPTH, RangeSummary};

pub(super) type RangeId = u32;
pub(super) const ROOT: RangeId = 0;

/// The name under which ranges and kernels are counted once there is no room for their own.
pub(super) const OTHERS: &str = "(others)";

const CHILDREN: usize = 1000;
/// Past this many ranges, new names go to [`OTHERS`]. Those, and the ranges inside them, may take as
/// many again, so that `step 1000000` still shows what it is made of.
const RANGES: usize = 8192;
const NAME_BYTES: usize = 1024;

/// As much of `name` as is kept.
#[inline]
pub(super) fn shortened(name: &str) -> &str {
    let mut end = name.len().min(NAME_BYTES);
    while !name.is_char_boundary(end) {
        end -= 1;
    }
    &name[..end]
}

#[derive(Default)]
pub(super) struct Node {
    pub name: Arc<str>,
    parent: RangeId,
    depth: usize,
    children: HashMap<Arc<str>, RangeId>,
    among_others: bool,
    /// Whether the user asked for its counters.
    pub counted: bool,
    pub own: Costs,
    /// Of spans, and of threads that have ended.
    pub closed: Totals,
    /// One for each live thread that has opened it.
    pub tallies: Vec<Arc<Tally>>,
}

/// Where a range is counted.
#[derive(Clone, Copy)]
pub(super) enum Row {
    Own(RangeId),
    Others(RangeId),
    /// Only as a part of its parent.
    None,
}

pub(super) struct Tree {
    pub nodes: Vec<Node>,
    /// The names of the ranges that get counters.
    counted: Vec<String>,
}

impl Tree {
    /// `counted` is `None` for no counters, and empty for counters everywhere.
    pub fn new(counted: Option<&[String]>) -> Self {
        let root = Node {
            counted: counted.is_some_and(<[_]>::is_empty),
            ..Node::default()
        };
        Self {
            nodes: vec![root],
            counted: counted.unwrap_or_default().to_vec(),
        }
    }

    pub fn child(&mut self, parent: RangeId, name: &str) -> Row {
        let (node, name) = (&self[parent], shortened(name));
        if let Some(&child) = node.children.get(name) {
            return Row::Own(child);
        }
        let room = |most| node.depth < MAX_DEPTH && self.nodes.len() < most;
        let most = RANGES << usize::from(node.among_others);
        if node.children.len() < CHILDREN && room(most) {
            return Row::Own(self.add(parent, name));
        }
        match node.children.get(OTHERS) {
            Some(&others) => Row::Others(others),
            None if room(2 * RANGES) => Row::Others(self.add(parent, OTHERS)),
            None => Row::None,
        }
    }

    fn add(&mut self, parent: RangeId, name: &str) -> RangeId {
        let (id, above) = (self.nodes.len() as RangeId, &self[parent]);
        let node = Node {
            name: name.into(),
            parent,
            depth: above.depth + 1,
            among_others: above.among_others || name == OTHERS,
            counted: above.counted || self.counted.iter().any(|it| shortened(it) == name),
            ..Node::default()
        };
        self[parent].children.insert(node.name.clone(), id);
        self.nodes.push(node);
        id
    }

    /// The range that is to `onto` as `range` is to `base`, or `onto` if `range` is not inside `base`.
    pub fn graft(&mut self, range: RangeId, base: RangeId, onto: RangeId) -> RangeId {
        let (mut path, mut at) = (Vec::new(), range);
        while at != base {
            if at == ROOT {
                return onto;
            }
            path.push(self[at].name.clone());
            at = self[at].parent;
        }
        (path.iter().rev()).fold(onto, |parent, name| match self.child(parent, name) {
            Row::Own(child) | Row::Others(child) => child,
            Row::None => parent,
        })
    }

    /// The names that were to get counters, and that no range has had.
    pub fn unseen(&self) -> impl Iterator<Item = &String> {
        let is_seen = |name: &str| self.nodes.iter().any(|node| *node.name == *shortened(name));
        self.counted.iter().filter(move |name| !is_seen(name))
    }

    /// The ranges, with those that are open counted up to `now`.
    pub fn summaries(&self, now: Ticks, scale: Scale) -> Vec<RangeSummary> {
        let summary = |(id, node): (usize, &Node)| {
            let mut totals = node.closed.clone();
            (node.tallies.iter()).for_each(|tally| totals.add(&tally.read(now)));
            RangeSummary {
                name: node.name.to_string(),
                parent: (id > 0).then_some(node.parent as usize),
                calls: totals.calls,
                host_time: scale.time(totals.ticks).saturating_sub(totals.overhead),
                color: totals.color.map(|(_, color)| color as u32),
                value: totals.value.map(|(_, value)| value),
                own: node.own.clone(),
                ..RangeSummary::default()
            }
        };
        self.nodes.iter().enumerate().map(summary).collect()
    }
}

impl std::ops::Index<RangeId> for Tree {
    type Output = Node;

    fn index(&self, id: RangeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl std::ops::IndexMut<RangeId> for Tree {
    fn index_mut(&mut self, id: RangeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
