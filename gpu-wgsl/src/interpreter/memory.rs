//! Loads, stores and atomics on the memory that invocations share.

use naga::AtomicFunction;

use super::argument::{Access, Argument};
use super::code::{Address, Scalar, Space, Type};
use super::mask::Active;
use super::race::{Conflict, Races};
use super::registers::Registers;

pub(super) struct Memory<'a, 'b> {
    pub arguments: &'a mut [Argument<'b>],
    pub workgroup: Vec<u8>,
    /// `None` if they are not looked for.
    pub races: Option<Races>,
}

/// An access that must not happen.
pub(super) struct Violation {
    pub lane: usize,
    pub offset: usize,
    pub cause: Cause,
}

pub(super) enum Cause {
    Unwritten,
    Race { conflict: Conflict, writes: bool },
}

/// The byte offset of each invocation's access.
#[derive(Clone, Copy)]
pub(super) struct Offsets<'a> {
    pub base: usize,
    /// More for each invocation, in units of two bytes.
    pub dynamic: Option<&'a [u32]>,
}

impl<'a> Offsets<'a> {
    fn new(address: Address, dynamic: Option<&'a [u32]>) -> Self {
        Self {
            base: address.offset as usize,
            dynamic,
        }
    }

    #[inline(always)]
    pub fn at(self, lane: usize) -> usize {
        self.base + self.dynamic.map_or(0, |units| units[lane] as usize * 2)
    }
}

#[inline(always)]
fn get<const N: usize>(bytes: &[u8], offset: usize) -> u32 {
    let mut word = [0; 4];
    word[..N].copy_from_slice(&bytes[offset..offset + N]);
    u32::from_le_bytes(word)
}

fn gather<const N: usize>(row: &mut [u32], bytes: &[u8], offsets: Offsets<'_>, active: &Active) {
    let span = active.span.clone();
    match offsets.dynamic {
        None => row[span].fill(get::<N>(bytes, offsets.base)),
        Some(units) if active.is_dense() => {
            let bytes = &bytes[offsets.base..];
            for (word, &units) in row[span.clone()].iter_mut().zip(&units[span]) {
                *word = get::<N>(bytes, units as usize * 2);
            }
        }
        Some(_) => active.each(|lane| row[lane] = get::<N>(bytes, offsets.at(lane))),
    }
}

fn scatter<const N: usize>(row: &[u32], bytes: &mut [u8], offsets: Offsets<'_>, active: &Active) {
    let mut put = |offset: usize, word: u32| {
        bytes[offset..offset + N].copy_from_slice(&word.to_le_bytes()[..N]);
    };
    match offsets.dynamic {
        Some(units) if active.is_dense() => {
            for (&word, &units) in row[active.span.clone()]
                .iter()
                .zip(&units[active.span.clone()])
            {
                put(offsets.base + units as usize * 2, word);
            }
        }
        _ => active.each(|lane| put(offsets.at(lane), row[lane])),
    }
}

fn check_written(
    written: Option<&[u8]>,
    size: usize,
    offsets: Offsets<'_>,
    active: &Active,
) -> Result<(), Violation> {
    let Some(written) = written else {
        return Ok(());
    };
    active.try_each(|lane| {
        let offset = offsets.at(lane);
        // Sizes are even, and fixed-size steps beat a call to `memchr`.
        match written[offset..offset + size]
            .chunks_exact(2)
            .all(|pair| pair[0] != 0 && pair[1] != 0)
        {
            true => Ok(()),
            false => Err(Violation {
                lane,
                offset,
                cause: Cause::Unwritten,
            }),
        }
    })
}

impl Memory<'_, '_> {
    fn readable(&self, space: Space) -> (&[u8], Option<&[u8]>) {
        match space {
            Space::Workgroup => (&self.workgroup, None),
            Space::Argument(index) => self.arguments[index].view(),
        }
    }

    fn writable(&mut self, space: Space) -> (&mut [u8], Option<&mut [u8]>) {
        match space {
            Space::Workgroup => (&mut self.workgroup, None),
            Space::Argument(index) => match &mut self.arguments[index].0 {
                Access::ReadWrite(bytes, written) => (bytes, written.as_deref_mut()),
                Access::Read(..) => unreachable!("arguments were checked against the bindings"),
            },
        }
    }

    fn check_races(
        &mut self,
        site: usize,
        address: Address,
        offsets: Offsets<'_>,
        writes: bool,
        active: &Active,
    ) -> Result<(), Violation> {
        match &mut self.races {
            // WGSL's types let nothing but an atomic access reach an atomic.
            Some(races) if !address.atomic => {
                races.access(site, address.space, offsets, writes, active)
            }
            _ => Ok(()),
        }
    }

    pub fn load(
        &mut self,
        site: usize,
        result: Scalar,
        address: Address,
        registers: &mut Registers,
        active: &Active,
    ) -> Result<(), Violation> {
        let (rows, others) = registers.split(result.register, result.ty.words());
        let offsets = Offsets::new(
            address,
            address.dynamic.map(|register| others.row(register)),
        );
        self.check_races(site, address, offsets, false, active)?;
        let (bytes, written) = self.readable(address.space);
        check_written(written, result.ty.bytes() as usize, offsets, active)?;
        match result.ty.bytes() {
            2 => gather::<2>(rows, bytes, offsets, active),
            4 => gather::<4>(rows, bytes, offsets, active),
            _ => {
                let (low, high) = rows.split_at_mut(rows.len() / 2);
                gather::<4>(low, bytes, offsets, active);
                gather::<4>(high, &bytes[4..], offsets, active);
            }
        }
        Ok(())
    }

    pub fn store(
        &mut self,
        site: usize,
        address: Address,
        value: Scalar,
        registers: &Registers,
        active: &Active,
    ) -> Result<(), Violation> {
        let offsets = Offsets::new(
            address,
            address.dynamic.map(|register| registers.row(register)),
        );
        self.check_races(site, address, offsets, true, active)?;
        let (bytes, written) = self.writable(address.space);
        let (row, size) = (registers.row(value.register), value.ty.bytes() as usize);
        match size {
            2 => scatter::<2>(row, bytes, offsets, active),
            _ => scatter::<4>(row, bytes, offsets, active),
        }
        if size == 8 {
            scatter::<4>(
                registers.row(value.register.plus(1)),
                &mut bytes[4..],
                offsets,
                active,
            );
        }
        if let Some(written) = written {
            active.each(|lane| match size {
                4 => written[offsets.at(lane)..][..4].fill(1),
                _ => written[offsets.at(lane)..][..size].fill(1),
            });
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        update: Update,
        address: Address,
        registers: &mut Registers,
        active: &Active,
    ) -> Result<(), Violation> {
        let Update {
            result,
            function,
            value,
            compare,
        } = update;
        let (bytes, written) = self.writable(address.space);
        let offsets = Offsets::new(
            address,
            address.dynamic.map(|register| registers.row(register)),
        );
        check_written(
            written.as_deref(),
            value.ty.bytes() as usize,
            offsets,
            active,
        )?;
        let wide = value.ty.words() == 2;
        active.each(|lane| {
            let offset = Offsets::new(
                address,
                address.dynamic.map(|register| registers.row(register)),
            )
            .at(lane);
            let high = if wide { get::<4>(bytes, offset + 4) } else { 0 };
            let old = u64::from(high) << 32 | u64::from(get::<4>(bytes, offset));
            registers.set_bits(result, lane, old);
            if compare.is_none_or(|compare| registers.bits(compare, lane) == old) {
                let new =
                    combine(function, value.ty, old, registers.bits(value, lane)).to_le_bytes();
                bytes[offset..][..4].copy_from_slice(&new[..4]);
                if wide {
                    bytes[offset + 4..][..4].copy_from_slice(&new[4..]);
                }
            }
        });
        Ok(())
    }
}

/// An atomic read-modify-write.
pub(super) struct Update {
    pub result: Scalar,
    pub function: AtomicFunction,
    pub value: Scalar,
    pub compare: Option<Scalar>,
}

#[inline]
fn combine(function: AtomicFunction, ty: Type, old: u64, value: u64) -> u64 {
    let float = |bits: u64| f32::from_bits(bits as u32);
    let less = || match ty {
        Type::I32 => (old as i32) < value as i32,
        Type::I64 => (old as i64) < value as i64,
        _ => old < value,
    };
    match function {
        AtomicFunction::Add if ty == Type::F32 => (float(old) + float(value)).to_bits().into(),
        AtomicFunction::Subtract if ty == Type::F32 => (float(old) - float(value)).to_bits().into(),
        AtomicFunction::Add => old.wrapping_add(value),
        AtomicFunction::Subtract => old.wrapping_sub(value),
        AtomicFunction::And => old & value,
        AtomicFunction::InclusiveOr => old | value,
        AtomicFunction::ExclusiveOr => old ^ value,
        AtomicFunction::Min if less() => old,
        AtomicFunction::Max if !less() => old,
        AtomicFunction::Min | AtomicFunction::Max | AtomicFunction::Exchange { .. } => value,
    }
}
