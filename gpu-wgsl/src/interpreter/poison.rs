//! Values that must not be used.
//!
//! A load out of range, for one, is no fault if a `select` then discards it. So its result gets a
//! [`Mark`], which spreads to whatever is computed from it, and is reported where it has an effect.
//! Nearly all registers have none, which takes one test for a whole row.

use super::Hazard;
use super::code::{Register, Spread};
use super::mask::Active;
use super::race::Access;
use super::registers::Registers;

/// Where and why a value was poisoned.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub site: usize,
    pub lane: usize,
    pub cause: Cause,
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// The bits of the index.
    OutOfRange(u64),
    /// The offset of the scalar.
    Unwritten(usize),
    /// The offset of the scalar, and the store that nothing orders with this access.
    Race(usize, Access),
    /// The `subgroup_invocation_id` that was asked for.
    InactiveLane(i64),
    DivisionByZero,
    /// Only an index minds this one, and only sums and products pass it on. A hash wraps on
    /// purpose, and then takes some of the bits.
    Wrapped,
    /// What was loaded through such an index.
    WrappedLoad,
    NonFinite,
}

impl Cause {
    pub fn hazard(self) -> Hazard {
        match self {
            Self::OutOfRange(_) => Hazard::OutOfRange,
            Self::Unwritten(_) => Hazard::Uninitialized,
            Self::Race(..) => Hazard::Race,
            Self::InactiveLane(_) => Hazard::InactiveLane,
            Self::DivisionByZero => Hazard::DivisionByZero,
            Self::Wrapped | Self::WrappedLoad => Hazard::WrappedIndex,
            Self::NonFinite => Hazard::NonFinite,
        }
    }
}

impl Mark {
    /// Whether the value is unfit for any use, and not only as an index.
    pub fn spoils(&self) -> bool {
        !matches!(self.cause, Cause::Wrapped)
    }
}

/// The marks of a register file. A 64-bit scalar has its mark on its first register.
pub(super) struct Poison {
    rows: Vec<Row>,
    lanes: usize,
    /// How many marks all rows have.
    pub count: usize,
}

#[derive(Default)]
struct Row {
    count: usize,
    /// Empty until the first mark.
    marks: Vec<Option<Mark>>,
}

impl Poison {
    pub fn new(lanes: usize) -> Self {
        Self {
            rows: Vec::new(),
            lanes,
            count: 0,
        }
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.count) > 0 {
            for row in self.rows.iter_mut().filter(|row| row.count > 0) {
                row.count = 0;
                row.marks.fill(None);
            }
        }
    }

    /// Whether any invocation has a mark on `register`. A constant, being negative, has no row.
    #[inline(always)]
    pub fn touches(&self, register: Register) -> bool {
        let at = register.0 as usize;
        at < self.rows.len() && self.rows[at].count > 0
    }

    #[inline(always)]
    pub fn get(&self, register: Register, lane: usize) -> Option<Mark> {
        match self.touches(register) {
            true => self.rows[register.0 as usize].marks[lane],
            false => None,
        }
    }

    /// The mark on `register`, unless it only matters to an index.
    #[inline(always)]
    pub fn spoiling(&self, register: Register, lane: usize) -> Option<Mark> {
        self.get(register, lane).filter(Mark::spoils)
    }

    #[inline]
    pub fn set(&mut self, register: Register, lane: usize, mark: Option<Mark>) {
        if mark.is_none() && !self.touches(register) {
            return;
        }
        let at = register.0 as usize;
        if at >= self.rows.len() {
            self.rows.resize_with(at + 1, Row::default);
        }
        let row = &mut self.rows[at];
        row.marks.resize(self.lanes, None);
        let (added, old) = (
            mark.is_some(),
            std::mem::replace(&mut row.marks[lane], mark),
        );
        row.count = row.count + usize::from(added) - usize::from(old.is_some());
        self.count = self.count + usize::from(added) - usize::from(old.is_some());
    }

    /// Unmarks the new value in `result`. It is dead for the inactive invocations in between.
    #[inline(always)]
    pub fn cleanse(&mut self, result: Register, active: &Active) {
        if self.touches(result) {
            active
                .span
                .clone()
                .for_each(|lane| self.set(result, lane, None));
        }
    }

    /// Gives the new value in `result` the marks that `find` takes from `sources`.
    #[inline(always)]
    pub fn derive(
        &mut self,
        result: Register,
        sources: &[Register],
        active: &Active,
        find: impl Fn(&Self, usize) -> Option<Mark>,
    ) {
        self.cleanse(result, active);
        if self.count > 0 && sources.iter().any(|&source| self.touches(source)) {
            active.each(|lane| {
                if let mark @ Some(_) = find(self, lane) {
                    self.set(result, lane, mark);
                }
            });
        }
    }

    /// Marks the result of a function of `operands`.
    #[inline(never)]
    pub fn spread(
        &mut self,
        spread: Spread,
        result: Register,
        operands: &[Register; 4],
        registers: &Registers,
        active: &Active,
    ) {
        let [a, b, c, _] = *operands;
        self.derive(result, operands, active, |poison, lane| {
            let value = |register| registers.row(register)[lane];
            let spoiled = operands.iter().find_map(|&it| poison.spoiling(it, lane));
            let any = || spoiled.or(poison.get(a, lane)).or(poison.get(b, lane));
            let decides = |by| {
                let is_decisive = |it| value(it) == by && poison.get(it, lane).is_none();
                is_decisive(a) || is_decisive(b)
            };
            match spread {
                Spread::Select => (poison.spoiling(a, lane))
                    .or_else(|| poison.get(if value(a) != 0 { b } else { c }, lane)),
                Spread::Sum => any(),
                Spread::Product => any().filter(|_| !decides(0)),
                Spread::And => spoiled.filter(|_| !decides(0)),
                Spread::Or => spoiled.filter(|_| !decides(1)),
                Spread::Other => spoiled,
            }
        });
    }

    /// The first active invocation whose value in `register` is spoiled.
    #[inline(always)]
    pub fn find(&self, register: Register, active: &Active) -> Option<(usize, Mark)> {
        if !self.touches(register) {
            return None;
        }
        let check = |lane| {
            self.spoiling(register, lane)
                .map_or(Ok(()), |mark| Err((lane, mark)))
        };
        active.try_each(check).err()
    }
}
