//! Values for runs of bytes.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint runs, each with a value. Setting a run overwrites what it covers, so the cost of a
/// change is logarithmic on average, however the runs were cut.
#[derive(Clone, Debug)]
pub(crate) struct Spans<V> {
    /// The start and the value of each run, by its end.
    by_end: BTreeMap<usize, (usize, V)>,
}

impl<V> Default for Spans<V> {
    fn default() -> Self {
        Self {
            by_end: BTreeMap::new(),
        }
    }
}

impl<V: Clone> Spans<V> {
    /// The parts of runs that lie in `range`, in order.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &V)> {
        self.by_end
            .range(range.start + 1..)
            .map(move |(&end, (start, value))| (range.start.max(*start)..range.end.min(end), value))
            .take_while(|(part, _)| !part.is_empty())
    }

    /// Whether all runs lie in `range`.
    pub fn lies_in(&self, range: &Range<usize>) -> bool {
        let (first, last) = (self.by_end.values().next(), self.by_end.keys().next_back());
        first.is_none_or(|(start, _)| range.start <= *start)
            && last.is_none_or(|end| *end <= range.end)
    }

    pub fn clear(&mut self, range: Range<usize>) {
        while let Some((&end, (start, value))) = self.by_end.range_mut(range.start + 1..).next()
            && range.start.max(*start) < range.end
        {
            let head = (*start < range.start).then(|| (*start, value.clone()));
            if end > range.end {
                *start = range.end;
            } else {
                self.by_end.remove(&end);
            }
            self.by_end.extend(head.map(|head| (range.start, head)));
        }
    }

    pub fn set(&mut self, range: Range<usize>, value: V) {
        match self.by_end.get_mut(&range.end) {
            _ if range.is_empty() => {}
            Some((start, old)) if *start == range.start => *old = value,
            _ => {
                self.clear(range.clone());
                self.by_end.insert(range.end, (range.start, value));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpu_wgsl::interpreter::Dice;

    #[test]
    fn spans_agree_with_one_value_for_each_byte() {
        let mut dice = Dice::new(1, 0);
        let mut range = || {
            let (a, b) = (dice.below(25), dice.below(25));
            a.min(b)..a.max(b)
        };
        let (mut spans, mut model) = (Spans::default(), [None; 24]);
        for step in 0..5_000 {
            let (changed, value) = (range(), (step % 3 > 0).then_some(step));
            model[changed.clone()].fill(value);
            match value {
                Some(value) => spans.set(changed, value),
                None => spans.clear(changed),
            }
            let (asked, mut found, mut expected) = (range(), [None; 24], [None; 24]);
            expected[asked.clone()].copy_from_slice(&model[asked.clone()]);
            spans
                .within(asked)
                .for_each(|(part, value)| found[part].fill(Some(*value)));
            assert_eq!(found, expected, "step {step}");
        }
    }
}
