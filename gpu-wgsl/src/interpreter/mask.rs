//! Sets of the invocations of a workgroup.

use std::ops::Range;

use super::dice::Order;
use crate::limits::WORKGROUP_INVOCATIONS;

const WORDS: usize = WORKGROUP_INVOCATIONS as usize / 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Mask([u64; WORDS]);

impl Mask {
    pub fn first(count: usize) -> Self {
        Self(std::array::from_fn(|word| {
            match count.saturating_sub(word * 64) {
                64.. => u64::MAX,
                bits => (1 << bits) - 1,
            }
        }))
    }

    pub fn contains(&self, lane: usize) -> bool {
        self.0
            .get(lane / 64)
            .is_some_and(|word| word >> (lane % 64) & 1 == 1)
    }

    /// Visits the members. Where they are scattered, this is quicker than [`Active::each`].
    #[inline(always)]
    pub fn each(&self, mut visit: impl FnMut(usize)) {
        for (word, mut members) in self.0.into_iter().enumerate() {
            while members != 0 {
                visit(word * 64 + members.trailing_zeros() as usize);
                members &= members - 1;
            }
        }
    }

    /// Keeps the members that are in `kept`, and gives the others.
    pub fn keep(&mut self, kept: &Self) -> Self {
        let others = Self(std::array::from_fn(|word| self.0[word] & !kept.0[word]));
        self.0 = std::array::from_fn(|word| self.0[word] & kept.0[word]);
        others
    }

    /// Moves every member of `other` here.
    pub fn absorb(&mut self, other: &mut Self) {
        for (word, other) in self.0.iter_mut().zip(&mut other.0) {
            *word |= std::mem::take(other);
        }
    }

    /// Moves here the members of `other` whose condition is `wanted`.
    pub fn absorb_if(&mut self, other: &mut Self, conditions: &[u32], wanted: bool) {
        let words = self
            .0
            .iter_mut()
            .zip(&mut other.0)
            .zip(conditions.chunks(64));
        for ((word, other), conditions) in words.filter(|((_, other), _)| **other != 0) {
            // Most branches are uniform, and a sum vectorises where packing bits does not.
            let holds = match conditions
                .iter()
                .fold(0u32, |sum, &holds| sum.wrapping_add(holds & 1))
                as usize
            {
                0 => 0,
                count if count == conditions.len() => u64::MAX,
                _ => conditions
                    .iter()
                    .rfold(0, |bits, &holds| bits << 1 | u64::from(holds & 1)),
            };
            let moved = *other & if wanted { holds } else { !holds };
            *word |= moved;
            *other &= !moved;
        }
    }
}

/// The invocations that are running, with what every instruction asks about them.
#[derive(Clone, Default)]
pub(super) struct Active {
    pub mask: Mask,
    /// From the first member to the last.
    pub span: Range<usize>,
    pub count: usize,
}

impl Active {
    pub fn new(mask: Mask) -> Self {
        let (mut start, mut end, mut count) = (usize::MAX, 0, 0);
        for (index, word) in mask.0.iter().enumerate().filter(|(_, word)| **word != 0) {
            start = start.min(index * 64 + word.trailing_zeros() as usize);
            end = index * 64 + 64 - word.leading_zeros() as usize;
            count += word.count_ones() as usize;
        }
        Self {
            mask,
            span: start.min(end)..end,
            count,
        }
    }

    pub fn is_dense(&self) -> bool {
        self.count == self.span.len()
    }

    /// The members for which `holds` does.
    pub fn filter(&self, holds: impl Fn(usize) -> bool) -> Self {
        let mut mask = Mask::default();
        self.each(|lane| mask.0[lane / 64] |= u64::from(holds(lane)) << (lane % 64));
        Self::new(mask)
    }

    #[inline(always)]
    pub fn each_in(&self, order: Order, mut visit: impl FnMut(usize)) {
        let dense = self.is_dense();
        order.each(self.span.clone(), |lane| {
            if dense || self.mask.contains(lane) {
                visit(lane);
            }
        });
    }

    /// Visits the members in order, until one fails.
    #[inline(always)]
    pub fn try_each<E>(&self, mut visit: impl FnMut(usize) -> Result<(), E>) -> Result<(), E> {
        // With one call of `visit`, it is inlined however long it is.
        let (
            dense,
            Range {
                start: mut lane,
                end,
            },
        ) = (self.is_dense(), self.span.clone());
        while lane < end {
            if !dense {
                let rest = self.mask.0[lane / 64] >> (lane % 64);
                if rest == 0 {
                    lane += 64 - lane % 64;
                    continue;
                }
                lane += rest.trailing_zeros() as usize;
            }
            visit(lane)?;
            lane += 1;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn each(&self, mut visit: impl FnMut(usize)) {
        let Ok(()) = self.try_each(|lane| {
            visit(lane);
            Ok::<(), std::convert::Infallible>(())
        });
    }
}
