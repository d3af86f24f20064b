//! Upload, compute and download on three streams, with two buffers at each step.

use std::cell::RefCell;

use cudarc::driver::result;
use gpulane::Grid;

use crate::Outcome;
use crate::rig::{Rig, address};
use crate::timing::{compare, each};

const CHUNKS: usize = 64;

pub fn run(rig: &Rig) -> Outcome {
    // The rounds make the kernel take about as long as a copy, so that any lost overlap shows.
    [
        ("8 MiB", 2 << 20),
        ("1 MiB", 256 << 10),
        ("256 KiB", 64 << 10),
    ]
    .into_iter()
    .try_for_each(|(size, len)| pipeline(rig, size, len, 2000))
}

fn pipeline(rig: &Rig, size: &str, len: usize, rounds: u32) -> Outcome {
    let input: Vec<f32> = (0..CHUNKS * len).map(|at| (at % 1000) as f32).collect();
    let device = &rig.device;
    let (up, compute, down) = (
        device.stream("up")?,
        device.stream("compute")?,
        device.stream("down")?,
    );
    let (mut from, mut to) = (
        device.pinned::<f32>(input.len())?,
        device.pinned::<f32>(input.len())?,
    );
    from.write()?.copy_from_slice(&input);
    let step = compute.upload(&vec![1.0f32; len])?;
    let mut slots = [
        (up.empty::<f32>(len)?, up.empty::<f32>(len)?),
        (up.empty(len)?, up.empty(len)?),
    ];
    let ours = RefCell::new(|| {
        for chunk in 0..CHUNKS {
            let (range, (a, c)) = (chunk * len..(chunk + 1) * len, &mut slots[chunk % 2]);
            up.copy(from.slice(range.clone())?, &mut *a)?;
            compute.launch(&rig.add, Grid::threads(len), (&*a, &step, &mut *c, rounds))?;
            down.copy(&*c, to.slice_mut(range)?)?;
        }
        Ok(down.sync()?)
    });
    let ours = || each(1, &mut *ours.borrow_mut());

    let context = &rig.context;
    let (raw_up, raw_compute, raw_down) = (
        context.new_stream()?,
        context.new_stream()?,
        context.new_stream()?,
    );
    // SAFETY: both are written before they are read. Flags of zero ask for plain pinned memory.
    let (mut raw_from, mut raw_to) = unsafe {
        (
            context.alloc_pinned_with_flags::<f32>(input.len(), 0)?,
            context.alloc_pinned_with_flags::<f32>(input.len(), 0)?,
        )
    };
    let (raw_from, raw_to) = (raw_from.as_mut_slice()?, raw_to.as_mut_slice()?);
    raw_from.copy_from_slice(&input);
    let buffers = (0..5)
        .map(|_| raw_up.clone_htod(&vec![1.0f32; len]))
        .collect::<Result<Vec<_>, _>>()?;
    let buffers: Vec<_> = buffers
        .iter()
        .map(|buffer| address(buffer, &raw_up))
        .collect();
    let events = (0..6)
        .map(|_| context.new_event(None))
        .collect::<Result<Vec<_>, _>>()?;
    context.synchronize()?;
    let mut raw = || {
        for chunk in 0..CHUNKS {
            let (range, slot) = (chunk * len..(chunk + 1) * len, chunk % 2);
            let (a, c) = (buffers[slot], buffers[2 + slot]);
            let [uploaded, computed, downloaded] = [0, 2, 4].map(|first| &events[first + slot]);
            // SAFETY: every buffer has `len` floats, and the events order each use after the last.
            unsafe {
                let wait = |stream: &cudarc::driver::CudaStream,
                            event: &cudarc::driver::CudaEvent| {
                    cudarc::driver::sys::cuStreamWaitEvent(stream.cu_stream(), event.cu_event(), 0)
                        .result()
                };
                wait(&raw_up, computed)?;
                result::memcpy_htod_async(a, &raw_from[range.clone()], raw_up.cu_stream())?;
                result::event::record(uploaded.cu_event(), raw_up.cu_stream())?;
                wait(&raw_compute, uploaded)?;
                wait(&raw_compute, downloaded)?;
                rig.raw_launch(raw_compute.cu_stream(), [a, buffers[4], c], len, rounds)?;
                result::event::record(computed.cu_event(), raw_compute.cu_stream())?;
                wait(&raw_down, computed)?;
                result::memcpy_dtoh_async(&mut raw_to[range], c, raw_down.cu_stream())?;
                result::event::record(downloaded.cu_event(), raw_down.cu_stream())?;
            }
        }
        Ok(raw_down.synchronize()?)
    };

    compare(
        &format!("Double-buffered pipeline of {CHUNKS} chunks of {size}"),
        21,
        Some(size_of_val(&input[..])),
        &mut [
            ("raw, with events placed by hand", &mut || each(1, &mut raw)),
            ("gpulane, with inferred waits only", &mut || {
                rig.without_context(ours)
            }),
            ("the same, on a thread that has the context", &mut { ours }),
        ],
    )?;
    let right = |output: &[f32]| {
        output
            .iter()
            .zip(&input)
            .all(|(output, input)| *output == input + rounds as f32)
    };
    assert!(right(&to.read()?) && right(raw_to));
    Ok(())
}
