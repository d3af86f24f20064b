//! What the workgroups of one run share.

use super::batch::{Batch, Strand};
use super::code::Code;
use super::dice::{Dice, Order};
use super::journal::Journal;
use super::poison::{Cause, Poison};
use super::race::{BatchRaces, Hindsight, History, Races};
use super::registers::Registers;
use super::{Argument, Counts, Fault, FaultKind, Hazard, Options};
use crate::front::Checked;
use crate::{Binding, BindingKind, WgslFeature};

/// The invocations that small workgroups are batched up to, and the bytes of registers.
const BATCH_LANES: usize = 256;
const BATCH_BYTES: usize = 16 << 20;

pub(super) struct Launch<'a, 'b> {
    pub program: &'a Checked,
    pub code: &'a Code,
    pub options: &'a Options,
    pub groups: [u32; 3],
    /// The invocations of a workgroup.
    pub group_lanes: usize,
    /// The workgroups of a full batch.
    pub batch_groups: usize,
    /// The `local_invocation_id` of each invocation of a workgroup, by axis.
    pub local_ids: [Vec<u32>; 3],
    pub array_lengths: Vec<u32>,
    pub arguments: &'a mut [Argument<'b>],
    /// One for each argument, or none if races are not looked for: only they repeat a run.
    pub journals: Vec<Journal>,
    pub races: Option<Races<'a>>,
    /// `None` if all runs in order.
    pub chance: Option<Chance>,
    pub stall: Stall,
    pub counts: Counts,
    /// Room for the invocations whose load is poisoned.
    pub spoiled: Vec<(usize, Cause)>,
}

pub(super) struct Chance {
    pub dice: Dice,
    /// The chance in percent that another strand runs before an atomic. Where it is low, one gets
    /// far ahead of another; where it is high, they interleave finely.
    pub restlessness: usize,
}

/// What has happened since a workgroup last ended, stored to storage or changed an atomic.
#[derive(Default)]
pub(super) struct Stall {
    /// How often a loop has read an atomic.
    pub polls: usize,
    pub steps: u64,
}

/// The coordinates of the `index`th point of a box, x fastest.
pub(super) fn unflatten(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

fn history(bytes: usize, granule: usize) -> Result<History, Fault> {
    History::new(bytes, granule).ok_or_else(|| {
        let message = format!("the host has no room to look for races in {bytes} bytes");
        Fault::new(FaultKind::Unsupported, message)
            .help("pass a smaller slice, or turn the check for races in kernels off")
    })
}

fn histories(program: &Checked, arguments: &[Argument<'_>]) -> Result<Vec<Option<History>>, Fault> {
    let is_half = |feature| matches!(feature, &WgslFeature::F16 | &WgslFeature::Int16);
    let smallest = if program.features.iter().any(is_half) {
        2
    } else {
        4
    };
    let of_argument = |(argument, binding): (&Argument<'_>, &Binding)| {
        let granule = binding
            .layout
            .only_scalar()
            .map_or(smallest, |it| it.size());
        (binding.kind == BindingKind::ReadWrite && binding.used)
            .then(|| history(argument.view().0.len(), granule as usize))
            .transpose()
    };
    arguments
        .iter()
        .zip(&program.bindings)
        .map(of_argument)
        .collect()
}

impl<'a, 'b> Launch<'a, 'b> {
    pub fn new(
        program: &'a Checked,
        code: &'a Code,
        groups: [u32; 3],
        arguments: &'a mut [Argument<'b>],
        options: &'a Options,
        hindsight: &'a mut Hindsight,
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

        let (mut races, mut journals) = (None, Vec::new());
        if options.reports.contains(Hazard::Race) {
            races = Some(Races::new(histories(program, arguments)?, hindsight));
            journals.extend(arguments.iter().map(|it| Journal::new(it.view().0.len())));
        }
        // With no atomics and no races, no order can change the result.
        let seed = options.seed.filter(|_| code.has_atomics || races.is_none());
        let chance = seed.map(|seed| {
            let mut dice = Dice::new(seed, 0);
            let restlessness = dice.pick(&[5, 25, 50, 100]);
            Chance { dice, restlessness }
        });

        let size = program.entry().workgroup_size;
        let group_lanes = size.iter().product::<u32>() as usize;
        let is_plain = code.workgroup_bytes == 0
            && !code.has_barriers
            && !code.polls
            && !program.features.contains(&WgslFeature::Subgroups);
        let batch_lanes = BATCH_LANES.min(BATCH_BYTES / code.bytes_per_lane().max(1));
        let batch_groups = if is_plain {
            batch_lanes / group_lanes
        } else {
            1
        };
        Ok(Self {
            program,
            code,
            options,
            groups,
            group_lanes,
            batch_groups: (batch_groups as u64).min(volume(groups)).max(1) as usize,
            local_ids: [0, 1, 2].map(|axis| {
                let lanes = 0..group_lanes as u64;
                lanes.map(|lane| unflatten(lane, size)[axis]).collect()
            }),
            array_lengths,
            arguments,
            journals,
            races,
            chance,
            stall: Stall::default(),
            counts: Counts::default(),
            spoiled: Vec::new(),
        })
    }

    #[inline(always)]
    pub fn reports(&self, hazard: Hazard) -> bool {
        self.options.reports.contains(hazard)
    }

    pub fn batches(&self) -> u64 {
        volume(self.groups).div_ceil(self.batch_groups as u64)
    }

    /// The next order for things that hardware takes in any.
    pub fn order(&mut self) -> Order {
        (self.chance.as_mut()).map_or(Order::RISING, |chance| Order::drawn(&mut chance.dice))
    }

    /// Starts the batch `number`, in the memory of one that has ended if there is one.
    pub fn start(&mut self, number: u64, ended: Option<Batch>) -> Result<Batch, Fault> {
        let mut batch = ended.map_or_else(|| self.allocate(), Ok)?;
        batch.first = number * self.batch_groups as u64;
        let count = (volume(self.groups) - batch.first).min(self.batch_groups as u64) as usize;
        let next = |&[x, y, z]: &[u32; 3]| {
            Some(match (x + 1 < self.groups[0], y + 1 < self.groups[1]) {
                (true, _) => [x + 1, y, z],
                (false, true) => [0, y + 1, z],
                (false, false) => [0, 0, z + 1],
            })
        };
        let ids = std::iter::successors(Some(unflatten(batch.first, self.groups)), next);
        batch.groups.clear();
        batch.groups.extend(ids.take(count));
        (batch.lanes, batch.steps) = (count * self.group_lanes, 0);
        batch.poison.clear();
        batch.memory.fill(0);
        batch.ready.push(Strand::new(self.code, batch.lanes));
        if let (Some(races), Some(own)) = (&mut self.races, &mut batch.races) {
            races.start(own, batch.first);
        }
        Ok(batch)
    }

    fn allocate(&self) -> Result<Batch, Fault> {
        let (lanes, bytes) = (
            self.batch_groups * self.group_lanes,
            self.code.workgroup_bytes as usize,
        );
        let history = self.races.as_ref().map(|_| history(bytes, 4)).transpose()?;
        Ok(Batch {
            first: 0,
            groups: Vec::new(),
            lanes,
            registers: Registers::new(self.code, lanes),
            poison: Poison::new(lanes),
            memory: vec![0; bytes],
            races: history.map(|it| BatchRaces::new(it, lanes, self.options.subgroup_size)),
            steps: 0,
            ready: Vec::new(),
            waiting: Vec::new(),
        })
    }
}

/// A grid too large to count would never end anyway.
fn volume(groups: [u32; 3]) -> u64 {
    (groups.iter()).fold(1, |all: u64, &axis| all.saturating_mul(axis.into()))
}
