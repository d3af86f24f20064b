//! Launches.

use std::ops::Range;
use std::sync::Arc;

use gpu_core::backend::{Access, Arg, Module};
use gpu_core::{Capability, Kernel, Result};

use super::rig::{Block, Queue, Rig};
use crate::check::{Check, same};
use crate::kernels::{MIX_WGSL, mix, places};

cases! {
    O1: launches_take_effect_in_the_order_queued;
    M1: a_module_may_be_dropped_while_its_launch_is_queued;
    M3: a_launch_sees_exactly_its_regions,
        a_launch_takes_two_regions_of_one_allocation,
        a_launch_takes_an_empty_region;
    K1: a_launch_keeps_the_values_that_it_was_given,
        a_grid_runs_along_all_three_axes;
    K2: a_kernel_with_no_native_code_runs;
}

/// Queues `y = y * a + x` over ranges of words, with more threads than words.
#[track_caller]
fn launch_mix(
    queue: &Queue,
    module: &Arc<dyn Module>,
    a: u32,
    (x, from): (&Block, Range<usize>),
    (y, to): (&Block, Range<usize>),
) -> Result<()> {
    let groups = [to.len() as u32 / 8 + 2, 1, 1];
    let x = Arg::Buffer(x.at(4 * from.start..4 * from.end), Access::Read);
    let y = Arg::Buffer(y.at(4 * to.start..4 * to.end), Access::Write);
    queue.launch(module, groups, &[Arg::Value(&a.to_ne_bytes()), x, y])
}

fn launches_take_effect_in_the_order_queued(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.mix)?);
    let (x, y) = (rig.words(&[1])?, rig.words(&[0])?);
    rig.stall(&queue)?;
    queue.fill(&2u32.to_ne_bytes(), y.all())?;
    launch_mix(&queue, &module, 10, (&x, 0..1), (&y, 0..1))?;
    launch_mix(&queue, &module, 1000, (&y, 0..1), (&x, 0..1))?;
    queue.write(&5u32.to_ne_bytes(), y.all())?;
    launch_mix(&queue, &module, 10, (&y, 0..1), (&x, 0..1))?;
    same(&rig.words_of(&queue, &x)?, &[10215])
}

fn a_module_may_be_dropped_while_its_launch_is_queued(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.mix)?);
    let (x, y) = (rig.words(&[1])?, rig.words(&[2])?);
    rig.stall(&queue)?;
    launch_mix(&queue, &module, 10, (&x, 0..1), (&y, 0..1))?;
    drop(module);
    same(&rig.words_of(&queue, &y)?, &[21])
}

#[track_caller]
fn mixes_slices(rig: &Rig, kernel: &Kernel) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(kernel)?);
    let (xs, mut ys): (Vec<u32>, Vec<u32>) = ((1000..1100).collect(), (0..100).collect());
    let (x, y) = (rig.words(&xs)?, rig.words(&ys)?);
    for (from, to) in [
        (0..100, 0..100),
        (0..9, 1..4),
        (3..5, 0..9),
        (64..99, 65..100),
        (99..100, 63..64),
    ] {
        launch_mix(&queue, &module, 3, (&x, from.clone()), (&y, to.clone()))?;
        xs[from]
            .iter()
            .zip(&mut ys[to])
            .for_each(|(x, y)| *y = mix(3, *x, *y));
        same(&rig.words_of(&queue, &y)?, &ys)?;
    }
    same(&rig.words_of(&queue, &x)?, &xs)
}

fn a_launch_sees_exactly_its_regions(rig: &Rig) -> Check {
    mixes_slices(rig, &rig.kernels()?.mix)
}

fn a_kernel_with_no_native_code_runs(rig: &Rig) -> Check {
    rig.require(Capability::Wgsl)?;
    mixes_slices(rig, &Kernel::wgsl(MIX_WGSL, "mix_in")?)
}

fn a_launch_takes_two_regions_of_one_allocation(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.mix)?);
    let x = rig.words(&[1, 2, 3, 4, 5])?;
    launch_mix(&queue, &module, 10, (&x, 0..2), (&x, 2..4))?;
    launch_mix(&queue, &module, 100, (&x, 3..5), (&x, 0..1))?;
    same(&rig.words_of(&queue, &x)?, &[142, 2, 31, 42, 5])
}

fn a_launch_takes_an_empty_region(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.mix)?);
    let (x, y) = (rig.words(&[1; 64])?, rig.words(&[2; 64])?);
    for (from, to) in [(0..0, 0..2), (64..64, 0..2), (0..2, 1..1), (0..2, 64..64)] {
        launch_mix(&queue, &module, 10, (&x, from), (&y, to))?;
    }
    same(&rig.words_of(&queue, &y)?, &[2; 64])
}

fn a_launch_keeps_the_values_that_it_was_given(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.mix)?);
    let (x, y) = (rig.words(&[1])?, rig.words(&[1])?);
    rig.stall(&queue)?;
    let factors = (0..300).map(|round| 0x0101_0001 + 2 * round);
    for a in factors.clone() {
        launch_mix(&queue, &module, a, (&x, 0..1), (&y, 0..1))?;
    }
    same(
        &rig.words_of(&queue, &y)?,
        &[factors.fold(1, |y, a| mix(a, 1, y))],
    )
}

fn a_grid_runs_along_all_three_axes(rig: &Rig) -> Check {
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.place)?);
    let mut expected: Vec<_> = places([3 * 2, 2 * 3, 4]).collect();
    expected.extend([0; 8]);
    let out = rig.words(&vec![0; expected.len()])?;
    queue.launch(&module, [3, 2, 4], &[Arg::Buffer(out.all(), Access::Write)])?;
    same(&rig.words_of(&queue, &out)?, &expected)
}
