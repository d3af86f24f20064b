//! The register file: a row for each register, a column for each invocation.

use std::ops::Range;

use super::alu::Rows;
use super::code::{Code, Register, Scalar};
use super::mask::Active;

pub(super) struct Registers {
    words: Vec<u32>,
    lanes: usize,
    /// The row of register 0.
    origin: usize,
}

/// Every register but the ones being written.
pub(super) struct Others<'a> {
    below: &'a [u32],
    above: &'a [u32],
    above_start: usize,
    lanes: usize,
    origin: usize,
}

impl<'a> Others<'a> {
    #[inline]
    pub fn row(&self, register: Register) -> &'a [u32] {
        let start = self.origin.wrapping_add_signed(register.0 as isize) * self.lanes;
        match start.checked_sub(self.above_start) {
            Some(start) => &self.above[start..][..self.lanes],
            None => &self.below[start..][..self.lanes],
        }
    }
}

impl Registers {
    pub fn new(code: &Code, lanes: usize) -> Self {
        let origin = code.constants.len();
        let mut words = vec![0; (origin + code.registers as usize) * lanes];
        for (row, &constant) in words
            .chunks_exact_mut(lanes)
            .zip(code.constants.iter().rev())
        {
            row.fill(constant);
        }
        Self {
            words,
            lanes,
            origin,
        }
    }

    fn start(&self, register: Register) -> usize {
        self.origin.wrapping_add_signed(register.0 as isize) * self.lanes
    }

    #[inline]
    pub fn row(&self, register: Register) -> &[u32] {
        &self.words[self.start(register)..][..self.lanes]
    }

    #[inline]
    pub fn bits(&self, scalar: Scalar, lane: usize) -> u64 {
        let at = self.start(scalar.register) + lane;
        let high = if scalar.ty.words() == 2 {
            self.words[at + self.lanes]
        } else {
            0
        };
        u64::from(high) << 32 | u64::from(self.words[at])
    }

    #[inline]
    pub fn set_bits(&mut self, scalar: Scalar, lane: usize, bits: u64) {
        let at = self.start(scalar.register) + lane;
        self.words[at] = bits as u32;
        if scalar.ty.words() == 2 {
            self.words[at + self.lanes] = (bits >> 32) as u32;
        }
    }

    /// `count` rows to write, from `first` on, and the rest to read.
    #[inline]
    pub fn split(&mut self, first: Register, count: u32) -> (&mut [u32], Others<'_>) {
        let (start, length) = (self.start(first), count as usize * self.lanes);
        let (below, rest) = self.words.split_at_mut(start);
        let (rows, above) = rest.split_at_mut(length);
        (
            rows,
            Others {
                below,
                above,
                above_start: start + length,
                lanes: self.lanes,
                origin: self.origin,
            },
        )
    }

    /// What a function needs to compute `result` for the invocations `span`.
    #[inline]
    pub fn rows(&mut self, result: Register, span: &Range<usize>) -> Rows<'_> {
        let start = self.start(result);
        let (earlier, result) = self.words[span.start..].split_at_mut(start);
        Rows {
            result,
            earlier,
            origin: self.origin,
            lanes: self.lanes,
            count: span.end - span.start,
        }
    }

    fn copy(&mut self, from: usize, to: usize, span: Range<usize>) {
        self.words
            .copy_within(from + span.start..from + span.end, to + span.start);
    }

    pub fn get(
        &mut self,
        result: Register,
        first: Register,
        offset: Option<Register>,
        active: &Active,
    ) {
        let (result, first) = (self.start(result), self.start(first));
        let Some(offset) = offset.map(|offset| self.start(offset)) else {
            return self.copy(first, result, active.span.clone());
        };
        active.each(|lane| {
            let row = self.words[offset + lane] as usize;
            self.words[result + lane] = self.words[first + row * self.lanes + lane];
        });
    }

    pub fn set(
        &mut self,
        first: Register,
        offset: Option<Register>,
        value: Register,
        active: &Active,
    ) {
        let (first, value) = (self.start(first), self.start(value));
        match offset.map(|offset| self.start(offset)) {
            None if active.is_dense() => self.copy(value, first, active.span.clone()),
            None => (active.mask).each(|lane| self.words[first + lane] = self.words[value + lane]),
            Some(offset) => active.each(|lane| {
                let row = self.words[offset + lane] as usize;
                self.words[first + row * self.lanes + lane] = self.words[value + lane];
            }),
        }
    }
}
