//! Executes instructions, one workgroup at a time.

mod report;

use naga::{Barrier, BuiltIn};

use super::alu::Function;
use super::code::{Address, Bound, Code, Flow, Op, Register, Scalar, Space, Type, Work};
use super::mask::{Active, Mask};
use super::memory::{Memory, Update, Violation};
use super::race::{History, Races};
use super::registers::Registers;
use super::subgroup::Subgroups;
use super::{Argument, Counts, Fault, FaultKind, Options};
use crate::front::Checked;
use crate::{Binding, BindingKind, WgslFeature};

pub(super) struct Machine<'a, 'b> {
    program: &'a Checked,
    code: &'a Code,
    options: &'a Options,
    groups: [u32; 3],
    lanes: usize,
    /// `local_invocation_id` of each invocation, by axis.
    local_ids: [Vec<u32>; 3],
    array_lengths: Vec<u32>,
    registers: Registers,
    memory: Memory<'a, 'b>,
    saved: Vec<Mask>,
    active: Active,
    group: [u32; 3],
    /// The instruction that is running.
    site: usize,
    counts: Counts,
}

/// The coordinates of the `index`th point of a box, x fastest.
fn unflatten(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

fn races(
    program: &Checked,
    code: &Code,
    arguments: &[Argument<'_>],
    lanes: usize,
    subgroup_size: u32,
) -> Result<Races, Fault> {
    let history = |bytes, granule| {
        History::new(bytes, granule).ok_or_else(|| {
            let message = format!("the host has no room to look for races in {bytes} bytes");
            Fault::new(FaultKind::Unsupported, message)
                .help("pass a smaller slice, or turn the check for races in kernels off")
        })
    };
    let has_halves = (program.features.iter())
        .any(|feature| matches!(feature, WgslFeature::F16 | WgslFeature::Int16));
    let of_argument = |(argument, binding): (&Argument<'_>, &Binding)| {
        (binding.kind == BindingKind::ReadWrite && binding.used)
            .then(|| history(argument.view().0.len(), if has_halves { 2 } else { 4 }))
            .transpose()
    };
    let arguments = arguments.iter().zip(&program.bindings).map(of_argument);
    let arguments = arguments.collect::<Result<_, _>>()?;
    let workgroup = history(code.workgroup_bytes as usize, 4)?;
    Ok(Races::new(arguments, workgroup, lanes, subgroup_size))
}

impl<'a, 'b> Machine<'a, 'b> {
    pub fn new(
        program: &'a Checked,
        code: &'a Code,
        groups: [u32; 3],
        arguments: &'a mut [Argument<'b>],
        options: &'a Options,
    ) -> Result<Self, Fault> {
        let invalid = |message| Err(Fault::new(FaultKind::InvalidArgument, message));
        if arguments.len() != program.bindings.len() {
            return invalid(format!(
                "the kernel takes {} arguments, but got {}",
                program.bindings.len(),
                arguments.len()
            ));
        }
        if !matches!(options.subgroup_size, 4 | 8 | 16 | 32 | 64 | 128) {
            return invalid(format!(
                "the subgroup size is {}; it must be a power of two from 4 to 128",
                options.subgroup_size
            ));
        }
        let array_lengths = (arguments.iter().zip(&program.bindings))
            .map(|(argument, binding)| argument.array_length(binding))
            .collect::<Result<_, _>>()?;

        let size = program.entry().workgroup_size;
        let lanes = size.iter().product::<u32>() as usize;
        let races = (options.check_races)
            .then(|| races(program, code, arguments, lanes, options.subgroup_size))
            .transpose()?;
        Ok(Self {
            program,
            code,
            options,
            groups,
            lanes,
            local_ids: [0, 1, 2].map(|axis| {
                (0..lanes as u64)
                    .map(|lane| unflatten(lane, size)[axis])
                    .collect()
            }),
            array_lengths,
            registers: Registers::new(code, lanes),
            memory: Memory {
                arguments,
                workgroup: vec![0; code.workgroup_bytes as usize],
                races,
            },
            saved: vec![Mask::default(); code.masks],
            active: Active::default(),
            group: [0; 3],
            site: 0,
            counts: Counts::default(),
        })
    }

    pub fn run(mut self) -> Result<Counts, Fault> {
        if self.groups.contains(&0) {
            return Ok(self.counts);
        }
        let everyone = Active::new(Mask::first(self.lanes));
        for z in 0..self.groups[2] {
            for y in 0..self.groups[1] {
                for x in 0..self.groups[0] {
                    self.group = [x, y, z];
                    self.active = everyone.clone();
                    self.workgroup()?;
                }
            }
        }
        Ok(self.counts)
    }

    fn workgroup(&mut self) -> Result<(), Fault> {
        self.memory.workgroup.fill(0);
        if let Some(races) = &mut self.memory.races {
            races.start_workgroup();
        }
        let (code, mut next, mut steps) = (self.code, 0, 0);
        while let Some(op) = code.ops.get(next) {
            self.site = next;
            next += 1;
            steps += self.active.span.len().max(32) as u64;
            match *op {
                Op::Compute {
                    function,
                    result,
                    ref operands,
                    work,
                } => self.compute(function, result, operands, work),
                Op::Flow {
                    flow,
                    saved,
                    if_idle,
                } => {
                    self.flow(flow, saved);
                    if self.active.count == 0 {
                        next = code.labels[if_idle];
                    }
                }
                Op::Repeat { .. } if steps > self.options.step_budget => {
                    let message = format!(
                        "a workgroup is still running after {} steps",
                        self.options.step_budget
                    );
                    return Err(self.fault(FaultKind::StepBudget, message, self.active.span.start, "repeated")
                        .help("if the loop does end, raise the step budget; no invocation may wait in a loop for another"));
                }
                Op::Repeat { label } => next = code.labels[label],
                _ => self.execute(op)?,
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn flow(&mut self, flow: Flow, saved: usize) {
        let (mut active, saved) = (self.active.mask, &mut self.saved[saved]);
        match flow {
            Flow::ParkIf(condition, wanted) => {
                saved.absorb_if(&mut active, self.registers.row(condition), wanted)
            }
            Flow::Park => saved.absorb(&mut active),
            Flow::ResumeIf(condition) => {
                active.absorb_if(saved, self.registers.row(condition), true)
            }
            Flow::Resume => active.absorb(saved),
            Flow::Swap => std::mem::swap(&mut active, saved),
        }
        if active != self.active.mask {
            self.active = Active::new(active);
        }
    }

    // Kept apart, so that the loop around the arithmetic keeps its values in registers.
    #[inline(never)]
    fn execute(&mut self, op: &Op) -> Result<(), Fault> {
        let Self {
            registers,
            memory,
            active,
            site,
            ..
        } = self;
        let subgroups = Subgroups {
            active,
            size: self.options.subgroup_size as usize,
        };
        match *op {
            Op::Input {
                result,
                built_in,
                axis,
            } => self.input(result, built_in, axis),
            Op::ArrayLength { result, argument } => registers
                .split(result, 1)
                .0
                .fill(self.array_lengths[argument]),
            Op::Index {
                result,
                base,
                index,
                stride,
                bound,
                variable,
            } => {
                self.check_index(index, bound, variable)?;
                self.scale_index(result, base, index.register, stride);
            }
            Op::Get {
                result,
                first,
                offset,
            } => registers.get(result, first, offset, active),
            Op::Set {
                first,
                offset,
                value,
            } => registers.set(first, offset, value, active),
            Op::Load { result, address } => {
                let outcome = memory.load(*site, result, address, registers, active);
                self.counts.bytes_read += self.traffic(outcome, address, result.ty)?;
            }
            Op::Store { address, value } => {
                let outcome = memory.store(*site, address, value, registers, active);
                self.counts.bytes_written += self.traffic(outcome, address, value.ty)?;
            }
            Op::Atomic {
                result,
                address,
                function,
                value,
                compare,
            } => {
                let outcome = memory.atomic(
                    Update {
                        result,
                        function,
                        value,
                        compare,
                    },
                    address,
                    registers,
                    active,
                );
                let bytes = self.traffic(outcome, address, value.ty)?;
                self.counts.bytes_read += bytes;
                self.counts.bytes_written += bytes;
            }
            Op::Barrier(barrier) => self.barrier(barrier)?,
            Op::Ballot { result, predicate } => subgroups.ballot(registers, result, predicate),
            Op::Shuffle {
                result,
                value,
                source,
            } => subgroups.shuffle(registers, result, value, source),
            Op::Collective {
                result,
                value,
                function,
                kind,
                identity,
            } => {
                subgroups.collective(registers, [result, value], function, kind, identity);
            }
            Op::Compute { .. } | Op::Flow { .. } | Op::Repeat { .. } => {
                unreachable!("the caller runs these")
            }
        }
        Ok(())
    }

    fn compute(
        &mut self,
        function: Function,
        result: Register,
        operands: &[Register; 4],
        Work(ty, operations): Work,
    ) {
        function(
            &mut self.registers.rows(result, &self.active.span),
            operands,
        );
        *match ty {
            Type::F16 => &mut self.counts.f16_operations,
            Type::F32 => &mut self.counts.f32_operations,
            Type::F64 => &mut self.counts.f64_operations,
            _ => &mut self.counts.integer_operations,
        } += u64::from(operations) * self.active.count as u64;
    }

    fn input(&mut self, result: Register, built_in: BuiltIn, axis: usize) {
        let (size, subgroup) = (
            self.program.entry().workgroup_size[axis],
            self.options.subgroup_size,
        );
        let row = self.registers.split(result, 1).0;
        let indexed = row.iter_mut().zip(0u32..);
        match built_in {
            BuiltIn::GlobalInvocationId => {
                let first = self.group[axis].wrapping_mul(size);
                row.iter_mut()
                    .zip(&self.local_ids[axis])
                    .for_each(|(id, local)| *id = first.wrapping_add(*local));
            }
            BuiltIn::LocalInvocationId => row.copy_from_slice(&self.local_ids[axis]),
            BuiltIn::LocalInvocationIndex => indexed.for_each(|(id, lane)| *id = lane),
            BuiltIn::WorkGroupId => row.fill(self.group[axis]),
            BuiltIn::NumWorkGroups => row.fill(self.groups[axis]),
            BuiltIn::SubgroupSize => row.fill(subgroup),
            BuiltIn::NumSubgroups => row.fill((self.lanes as u32).div_ceil(subgroup)),
            BuiltIn::SubgroupId => indexed.for_each(|(id, lane)| *id = lane / subgroup),
            BuiltIn::SubgroupInvocationId => indexed.for_each(|(id, lane)| *id = lane % subgroup),
            _ => unreachable!("naga allows no other input to a compute entry point"),
        }
    }

    fn check_index(
        &self,
        index: Scalar,
        bound: Bound,
        variable: Option<usize>,
    ) -> Result<(), Fault> {
        let length = match bound {
            Bound::Fixed(length) => length,
            Bound::ArrayOf(argument) => self.array_lengths[argument],
        };
        let limit = if index.ty == Type::I32 {
            length.min(1 << 31)
        } else {
            length
        };
        let span = &self.registers.row(index.register)[self.active.span.clone()];
        if index.ty.words() == 1 && span.iter().fold(true, |all, &index| all & (index < limit)) {
            return Ok(());
        }
        self.active.try_each(|lane| {
            let value = match (index.ty, self.registers.bits(index, lane)) {
                (_, bits) if bits < limit.into() => return Ok(()),
                (Type::I32, bits) => i128::from(bits as i32),
                (Type::I64, bits) => i128::from(bits as i64),
                (_, bits) => i128::from(bits),
            };
            let name = variable.map(|variable| format!(" in `{}`", self.code.variables[variable].name)).unwrap_or_default();
            let message = format!("index {value} is out of range for length {length}{name}");
            let fault = self.fault(FaultKind::OutOfRange, message, lane, "indexed");
            Err(match bound {
                Bound::ArrayOf(_) => fault.help("compare the index with `arrayLength` first: a grid is rounded up to whole workgroups"),
                Bound::Fixed(_) => fault,
            })
        })
    }

    fn scale_index(
        &mut self,
        result: Register,
        base: Option<Register>,
        index: Register,
        stride: u32,
    ) {
        let span = self.active.span.clone();
        let (row, others) = self.registers.split(result, 1);
        let row = &mut row[span.clone()];
        row.iter_mut()
            .zip(&others.row(index)[span.clone()])
            .for_each(|(offset, index)| *offset = index.wrapping_mul(stride));
        if let Some(base) = base {
            row.iter_mut()
                .zip(&others.row(base)[span])
                .for_each(|(offset, base)| *offset = offset.wrapping_add(*base));
        }
    }

    fn barrier(&mut self, barrier: Barrier) -> Result<(), Fault> {
        if !barrier.contains(Barrier::SUB_GROUP) && self.active.count < self.lanes {
            let absent = (0..self.lanes)
                .find(|&lane| !self.active.mask.contains(lane))
                .unwrap_or(0);
            let message = format!(
                "only {} of a workgroup's {} invocations reach a barrier",
                self.active.count, self.lanes
            );
            return Err(self.fault(FaultKind::DivergentBarrier, message, absent, "not reached")
                .help("all must reach it together: guard the loads and stores, not the barrier, and do not return before it"));
        }
        if let Some(races) = &mut self.memory.races {
            races.barrier(barrier, &self.active);
        }
        Ok(())
    }

    /// The bytes of storage that a memory instruction moved, or its fault.
    fn traffic(
        &self,
        outcome: Result<(), Violation>,
        address: Address,
        ty: Type,
    ) -> Result<u64, Fault> {
        outcome.map_err(|violation| self.explain(violation, address))?;
        let storage = matches!(address.space, Space::Argument(index) if self.program.bindings[index].kind != BindingKind::Uniform);
        Ok(if storage {
            u64::from(ty.bytes()) * self.active.count as u64
        } else {
            0
        })
    }
}
