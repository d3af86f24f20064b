//! Operations across the active invocations of each subgroup.
//!
//! Subgroups are runs of `size` invocations by `local_invocation_index`.

use naga::CollectiveOperation;

use super::alu::{self, Function};
use super::code::{Register, Scalar, Source};
use super::mask::Active;
use super::registers::Registers;

pub(super) struct Subgroups<'a> {
    pub active: &'a Active,
    pub size: usize,
}

impl Subgroups<'_> {
    /// The active members of each subgroup.
    fn each(&self) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
        let span = &self.active.span;
        (span.start / self.size..span.end.div_ceil(self.size)).map(|subgroup| {
            (subgroup * self.size..(subgroup + 1) * self.size)
                .filter(|&lane| self.active.mask.contains(lane))
        })
    }

    pub fn ballot(&self, registers: &mut Registers, result: Register, predicate: Register) {
        let (rows, others) = registers.split(result, 4);
        let holds = others.row(predicate);
        for members in self.each() {
            let votes = members.clone().fold(0, |votes, lane| {
                votes | u128::from(holds[lane]) << (lane % self.size)
            });
            for (word, row) in rows.chunks_exact_mut(holds.len()).enumerate() {
                members
                    .clone()
                    .for_each(|lane| row[lane] = (votes >> (32 * word)) as u32);
            }
        }
    }

    /// WGSL leaves the value from an inactive or missing invocation open; here it is one's own.
    pub fn shuffle(
        &self,
        registers: &mut Registers,
        result: Register,
        value: Register,
        source: Source,
    ) {
        let (row, others) = registers.split(result, 1);
        let values = others.row(value);
        for members in self.each() {
            let Some(first) = members.clone().next() else {
                continue;
            };
            for lane in members {
                let operand = |register| others.row(register)[lane] as usize;
                let id = lane % self.size;
                let from = match source {
                    Source::First => Some(first % self.size),
                    Source::Lane(id) => Some(operand(id)),
                    Source::Down(delta) => id.checked_add(operand(delta)),
                    Source::Up(delta) => id.checked_sub(operand(delta)),
                    Source::Xor(mask) => Some(id ^ operand(mask)),
                    Source::Quad(member) => Some(id & !3 | operand(member) & 3),
                };
                let from = from
                    .filter(|&from| from < self.size)
                    .map(|from| lane - id + from);
                row[lane] = values[from
                    .filter(|&from| self.active.mask.contains(from))
                    .unwrap_or(lane)];
            }
        }
    }

    pub fn collective(
        &self,
        registers: &mut Registers,
        [result, value]: [Scalar; 2],
        function: Function,
        kind: CollectiveOperation,
        identity: u64,
    ) {
        for members in self.each() {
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
    }
}
