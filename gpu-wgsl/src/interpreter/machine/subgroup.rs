//! Operations across the active invocations of each subgroup.
//!
//! Subgroups are runs of `size` invocations by `local_invocation_index`.

use naga::CollectiveOperation;

use super::Machine;
use crate::interpreter::Hazard;
use crate::interpreter::alu::{self, Function};
use crate::interpreter::batch::Batch;
use crate::interpreter::code::{Register, Scalar, Source};
use crate::interpreter::mask::Active;
use crate::interpreter::poison::{Cause, Mark, Poison};

/// The active members of each subgroup.
fn subgroups(
    active: &Active,
    size: usize,
) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    (active.span.start / size..active.span.end.div_ceil(size)).map(move |subgroup| {
        (subgroup * size..(subgroup + 1) * size).filter(|&lane| active.mask.contains(lane))
    })
}

/// Poisons each `result` that a poisoned `value` of the same subgroup has gone into.
fn spread(
    poison: &mut Poison,
    [result, value]: [Register; 2],
    kind: CollectiveOperation,
    active: &Active,
    size: usize,
) {
    poison.cleanse(result, active);
    if !poison.touches(value) {
        return;
    }
    for members in subgroups(active, size) {
        let spoiled = members
            .clone()
            .find_map(|lane| Some((lane, poison.spoiling(value, lane)?)));
        let Some((first, mark)) = spoiled else {
            continue;
        };
        let from = match kind {
            CollectiveOperation::Reduce => 0,
            CollectiveOperation::InclusiveScan => first,
            CollectiveOperation::ExclusiveScan => first + 1,
        };
        (members.filter(|&lane| lane >= from))
            .for_each(|lane| poison.set(result, lane, Some(mark)));
    }
}

impl Machine<'_, '_, '_> {
    pub(super) fn ballot(&mut self, result: Register, predicate: Register) {
        let (active, size) = (
            &self.strand.active,
            self.launch.options.subgroup_size as usize,
        );
        let (rows, others) = self.batch.registers.split(result, 4);
        let holds = others.row(predicate);
        for members in subgroups(active, size) {
            let votes = members.clone().fold(0, |votes, lane| {
                votes | u128::from(holds[lane]) << (lane % size)
            });
            for (word, row) in rows.chunks_exact_mut(holds.len()).enumerate() {
                members
                    .clone()
                    .for_each(|lane| row[lane] = (votes >> (32 * word)) as u32);
            }
        }
        for word in 0..4 {
            let registers = [result.plus(word), predicate];
            spread(
                &mut self.batch.poison,
                registers,
                CollectiveOperation::Reduce,
                active,
                size,
            );
        }
    }

    /// WGSL leaves the value from an inactive or missing invocation open; here it is one's own.
    pub(super) fn shuffle(&mut self, result: Register, value: Register, source: Source) {
        let (active, size) = (
            &self.strand.active,
            self.launch.options.subgroup_size as usize,
        );
        let (site, is_reported) = (self.site, self.launch.reports(Hazard::InactiveLane));
        let Batch {
            registers, poison, ..
        } = self.batch;
        let (row, others) = registers.split(result, 1);
        let values = others.row(value);
        poison.cleanse(result, active);
        for members in subgroups(active, size) {
            let Some(first) = members.clone().next() else {
                continue;
            };
            for lane in members {
                let (id, start) = ((lane % size) as i64, lane - lane % size);
                let operand = |register| i64::from(others.row(register)[lane]);
                let (from, chooser) = match source {
                    Source::First => ((first - start) as i64, None),
                    Source::Lane(it) => (operand(it), Some(it)),
                    Source::Down(it) => (id + operand(it), Some(it)),
                    Source::Up(it) => (id - operand(it), Some(it)),
                    Source::Xor(it) => (id ^ operand(it), Some(it)),
                    Source::Quad(it) => (id & !3 | operand(it) & 3, Some(it)),
                };
                let other = start.wrapping_add(from as usize);
                let takes_part = (0..size as i64).contains(&from) && active.mask.contains(other);
                row[lane] = values[if takes_part { other } else { lane }];
                if !takes_part && is_reported {
                    let cause = Cause::InactiveLane(from);
                    poison.set(result, lane, Some(Mark { site, lane, cause }));
                } else if takes_part && poison.count > 0 {
                    let mark = chooser.and_then(|it| poison.spoiling(it, lane));
                    poison.set(result, lane, mark.or(poison.get(value, other)));
                }
            }
        }
    }

    pub(super) fn collective(
        &mut self,
        [result, value]: [Scalar; 2],
        function: Function,
        kind: CollectiveOperation,
        identity: u64,
    ) {
        let (active, size) = (
            &self.strand.active,
            self.launch.options.subgroup_size as usize,
        );
        let Batch {
            registers, poison, ..
        } = self.batch;
        for members in subgroups(active, size) {
            let mut total = None;
            for lane in members.clone() {
                let (before, own) = (total, registers.bits(value, lane));
                total = Some(before.map_or(own, |before| alu::apply(function, before, own)));
                let scan = if kind == CollectiveOperation::ExclusiveScan {
                    before
                } else {
                    total
                };
                registers.set_bits(result, lane, scan.unwrap_or(identity));
            }
            if let (CollectiveOperation::Reduce, Some(total)) = (kind, total) {
                members.for_each(|lane| registers.set_bits(result, lane, total));
            }
        }
        spread(
            poison,
            [result.register, value.register],
            kind,
            active,
            size,
        );
    }
}
