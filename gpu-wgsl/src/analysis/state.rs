//! What holds at one point of the kernel.

use std::collections::BTreeMap;

use super::known::{Interval, Known, Varies};

/// Stands for a value at run time. Values with one symbol are equal, so what a condition tells of
/// one holds for all. A variable gets a new symbol where paths join that gave it different ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Symbol(u32);

#[derive(Default)]
pub(super) struct Symbols(u32);

impl Symbols {
    pub fn next(&mut self) -> Symbol {
        self.0 += 1;
        Symbol(self.0)
    }

    pub fn item(&mut self, known: Known) -> Item {
        let (symbol, variable) = (self.next(), None);
        Item {
            symbol,
            known,
            variable,
        }
    }
}

/// A value or a pointer. Of a pointer, only how its address varies is known.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub symbol: Symbol,
    pub known: Known,
    /// The private or function variable that a pointer points into.
    pub variable: Option<Pointee>,
}

#[derive(Clone, Copy)]
pub(super) struct Pointee {
    pub slot: usize,
    pub is_whole: bool,
}

#[derive(Clone, Default)]
pub(super) struct State {
    /// The private variables, then the result and the variables of each call that is under way.
    pub variables: Vec<Item>,
    /// What the conditions on the way here have established.
    facts: BTreeMap<Symbol, Interval>,
}

impl State {
    pub fn size(&self) -> usize {
        self.variables.len() + self.facts.len()
    }

    pub fn refine(&self, mut item: Item) -> Item {
        if let Some(&fact) = self.facts.get(&item.symbol) {
            item.known.range = item.known.range.meet(fact);
        }
        item
    }

    pub fn assume(&mut self, facts: &[(Symbol, Interval)]) {
        for &(symbol, fact) in facts {
            let known = self.facts.entry(symbol).or_insert(fact);
            *known = known.meet(fact);
        }
    }

    /// What holds after either of two paths. `None` is a path that does not arrive.
    pub fn join(left: Option<Self>, right: Option<Self>, symbols: &mut Symbols) -> Option<Self> {
        let (mut left, right) = match (left, right) {
            (Some(left), Some(right)) => (left, right),
            (left, right) => return left.or(right),
        };
        for (slot, &other) in right.variables.iter().enumerate() {
            let own = left.refine(left.variables[slot]);
            let known = own.known.join(right.refine(other).known);
            left.variables[slot] = match own.symbol == other.symbol {
                true => Item { known, ..own },
                false => symbols.item(known),
            };
        }
        left.facts.retain(|symbol, fact| {
            let other = right.facts.get(symbol);
            other.map(|other| *fact = fact.join(*other)).is_some()
        });
        Some(left)
    }

    /// Threads that went different ways since the variables were `before` have met again here.
    pub fn reconverge(&mut self, before: &[Item], symbols: &mut Symbols) {
        for (slot, before) in before.iter().enumerate() {
            let now = self.refine(self.variables[slot]);
            if now.symbol != before.symbol {
                let varies = Varies::FREELY;
                self.variables[slot] = symbols.item(Known {
                    varies,
                    ..now.known
                });
            }
        }
    }
}
