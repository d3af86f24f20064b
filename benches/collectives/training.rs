//! A step of data-parallel training: each bucket of gradients is reduced on a second stream while the
//! next is computed, and the optimiser then reads them all.

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use gpulane::{Grid, Reduce};

use crate::rig::{Rig, address};
use crate::timing::{compare, each};
use crate::{Mode, Outcome};

/// How long the backward pass computes for each element.
const ROUNDS: u32 = 200;

pub fn run(rig: &Rig, modes: &[Mode; 2]) -> Outcome {
    for (mebibytes, buckets, batches) in [(16, 4, 21), (64, 2, 9)] {
        let len = mebibytes << 18;
        let [non_blocking, blocking] = modes;
        compare(
            &format!("A training step with {buckets} buckets of {mebibytes} MiB"),
            batches,
            Some((buckets * mebibytes) << 20),
            &mut [
                ("raw NCCL, blocking", &mut raw(rig, blocking, len, buckets)?),
                (
                    "raw NCCL, non-blocking",
                    &mut raw(rig, non_blocking, len, buckets)?,
                ),
                (
                    "gpulane, checked",
                    &mut ours(rig, non_blocking, len, buckets)?,
                ),
            ],
        )?;
    }
    Ok(())
}

fn ours(
    rig: &Rig,
    mode: &Mode,
    len: usize,
    buckets: usize,
) -> Outcome<impl FnMut() -> Outcome<f64>> {
    let (compute, reduce) = (rig.device.stream("compute")?, rig.device.stream("reduce")?);
    let (input, mut weights) = (
        compute.upload(&vec![1.0f32; len])?,
        compute.zeros::<f32>(len)?,
    );
    let mut gradients = (0..buckets)
        .map(|_| compute.zeros::<f32>(len))
        .collect::<gpulane::Result<Vec<_>>>()?;
    compute.sync()?;
    let grid = Grid::threads(len);
    Ok(move || {
        each(1, || {
            for bucket in &mut gradients {
                compute.launch(&rig.add, grid, (&input, &input, &mut *bucket, ROUNDS))?;
                mode.ours.all_reduce(&reduce, bucket, Reduce::Sum)?;
            }
            for bucket in &gradients {
                compute.launch(&rig.add, grid, (bucket, &input, &mut weights, 1u32))?;
            }
            Ok(compute.sync()?)
        })
    })
}

fn raw(
    rig: &Rig,
    mode: &Mode,
    len: usize,
    buckets: usize,
) -> Outcome<impl FnMut() -> Outcome<f64>> {
    let (compute, reduce) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let mut memory = vec![compute.clone_htod(&vec![1.0f32; len])?];
    let mut events = Vec::new();
    for _ in 0..=buckets {
        memory.push(compute.alloc_zeros::<f32>(len)?);
        let event = || rig.context.new_event(Some(CU_EVENT_DISABLE_TIMING));
        events.push((event()?, event()?));
    }
    let addresses: Vec<_> = memory
        .iter()
        .map(|slice| address(slice, &compute))
        .collect();
    compute.synchronize()?;
    Ok(move || {
        let _alive = &memory;
        let (input, weights) = (addresses[0], addresses[1]);
        let gradients = || addresses[2..].iter().zip(&events);
        // SAFETY: every buffer has `len` floats, the events order the two streams' uses of each
        // bucket, and all ranks run this same code.
        each(1, || unsafe {
            for (&bucket, (computed, reduced)) in gradients() {
                rig.raw_launch(compute.cu_stream(), [input, input, bucket], len, ROUNDS)?;
                computed.record(&compute)?;
                reduce.wait(computed)?;
                mode.raw.all_reduce(reduce.cu_stream(), bucket, len)?;
                reduced.record(&reduce)?;
            }
            for (&bucket, (_, reduced)) in gradients() {
                compute.wait(reduced)?;
                rig.raw_launch(compute.cu_stream(), [bucket, input, weights], len, 1)?;
            }
            Ok(compute.synchronize()?)
        })
    })
}
