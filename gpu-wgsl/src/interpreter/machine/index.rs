//! Indices, and the variables in registers that they select from.
//!
//! An index out of range poisons the offset that it gives. Nothing is accessed through such an
//! offset: a load's result inherits the mark, and a store is a fault.

use super::Machine;
use crate::interpreter::batch::Batch;
use crate::interpreter::code::{Bound, Register, Scalar, Type};
use crate::interpreter::mask::Active;
use crate::interpreter::poison::{Cause, Mark};
use crate::interpreter::{Fault, Hazard};

impl Machine<'_, '_, '_> {
    pub(super) fn index(
        &mut self,
        result: Register,
        base: Option<Register>,
        index: Scalar,
        stride: u32,
        bound: Bound,
    ) -> Result<(), Fault> {
        let active = &self.strand.active;
        self.require(index.register, active, "used as an index")?;
        let length = bound.length(&self.launch.array_lengths);
        let limit = if index.ty == Type::I32 {
            length.min(1 << 31)
        } else {
            length
        };

        let (
            Batch {
                registers, poison, ..
            },
            span,
        ) = (&mut *self.batch, active.span.clone());
        let (row, others) = registers.split(result, 1);
        let (row, mut fits) = (&mut row[span.clone()], index.ty.words() == 1);
        for (offset, &index) in row
            .iter_mut()
            .zip(&others.row(index.register)[span.clone()])
        {
            *offset = index.wrapping_mul(stride);
            fits &= index < limit;
        }
        if let Some(base) = base {
            for (offset, &base) in row.iter_mut().zip(&others.row(base)[span]) {
                *offset = offset.wrapping_add(base);
            }
        }

        let sources = [index.register, base.unwrap_or(index.register)];
        poison.derive(result, &sources, active, |poison, lane| {
            poison
                .get(sources[1], lane)
                .or(poison.get(sources[0], lane))
        });
        if !fits {
            active.each(|lane| {
                let bits = registers.bits(index, lane);
                if bits >= limit.into() {
                    let (site, cause) = (self.site, Cause::OutOfRange(bits));
                    poison.set(result, lane, Some(Mark { site, lane, cause }));
                }
            });
        }
        Ok(())
    }

    /// The active invocations whose `offset` is not poisoned; `None` if that may be all of them.
    #[inline(always)]
    pub(super) fn addressable(&self, offset: Option<Register>) -> Option<Active> {
        let poison = &self.batch.poison;
        let offset = offset.filter(|&offset| poison.touches(offset))?;
        let active = &self.strand.active;
        Some(active.filter(|lane| poison.get(offset, lane).is_none()))
    }

    /// Like [`addressable`](Self::addressable), for a store: leaving one out may be a fault.
    #[inline(always)]
    pub(super) fn writable(&self, offset: Option<Register>) -> Result<Option<Active>, Fault> {
        let (Some(offset), Some(addressable)) = (offset, self.addressable(offset)) else {
            return Ok(None);
        };
        self.strand
            .active
            .try_each(|lane| match self.batch.poison.get(offset, lane) {
                Some(mark) if !mark.spoils() => {
                    Err(self.reporter().used(mark, "used as an index", lane))
                }
                Some(mark) if self.launch.reports(Hazard::OutOfRange) => {
                    Err(self.reporter().poisoned(mark))
                }
                _ => Ok(()),
            })?;
        Ok(Some(addressable))
    }

    /// Gives `result` to the invocations that could not load it through `offset`: a poisoned zero.
    #[cold]
    pub(super) fn fail_load(&mut self, result: Scalar, offset: Register) {
        let Batch {
            registers, poison, ..
        } = &mut *self.batch;
        self.strand.active.each(|lane| {
            let Some(mut mark) = poison.get(offset, lane) else {
                return;
            };
            if !mark.spoils() {
                mark.cause = Cause::WrappedLoad;
            }
            registers.set_bits(result, lane, 0);
            let is_reported = self.launch.reports(mark.cause.hazard());
            poison.set(result.register, lane, is_reported.then_some(mark));
        });
    }

    pub(super) fn get(&mut self, result: Register, first: Register, offset: Option<Register>) {
        let addressable = self.addressable(offset);
        let active = addressable.as_ref().unwrap_or(&self.strand.active);
        let Batch {
            registers, poison, ..
        } = &mut *self.batch;
        registers.get(result, first, offset, active);
        match offset {
            _ if poison.count == 0 => {}
            None => poison.derive(result, &[first], active, |poison, lane| {
                poison.get(first, lane)
            }),
            Some(offset) => active.each(|lane| {
                let source = first.plus(registers.row(offset)[lane]);
                poison.set(result, lane, poison.get(source, lane));
            }),
        }
        if let (Some(offset), Some(_)) = (offset, addressable) {
            let (register, ty) = (result, Type::U32);
            self.fail_load(Scalar { register, ty }, offset);
        }
    }

    pub(super) fn set(
        &mut self,
        first: Register,
        offset: Option<Register>,
        value: Register,
    ) -> Result<(), Fault> {
        let writable = self.writable(offset)?;
        let active = writable.as_ref().unwrap_or(&self.strand.active);
        let Batch {
            registers, poison, ..
        } = &mut *self.batch;
        registers.set(first, offset, value, active);
        if poison.count > 0 && (offset.is_some() || poison.touches(first) || poison.touches(value))
        {
            active.each(|lane| {
                let target = first.plus(offset.map_or(0, |offset| registers.row(offset)[lane]));
                poison.set(target, lane, poison.get(value, lane));
            });
        }
        Ok(())
    }
}
