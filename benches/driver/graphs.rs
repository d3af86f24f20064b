//! Small launches to completion, one by one and as a graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use gpulane::{Buffer, Grid, Stream};

use crate::Outcome;
use crate::rig::{BLOCK, Rig, address};
use crate::timing::{compare, each};

const LAUNCHES: usize = 100;
const LEN: usize = BLOCK as usize;

pub fn run(rig: &Rig) -> Outcome {
    across(rig, 1, "100 launches to completion")?;
    across(rig, 4, "The same, forked over 4 streams and joined")
}

fn across(rig: &Rig, branches: usize, title: &str) -> Outcome {
    let streams = (0..branches).map(|_| rig.device.stream("branch"));
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let (main, sides) = (&streams[0], &streams[1..]);
    let input = main.upload(&[1.0f32; LEN])?;
    let outputs = (0..branches).map(|_| main.zeros::<f32>(LEN));
    let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    let step = |main: &Stream, outputs: &mut [Buffer<f32>]| {
        sides
            .iter()
            .try_for_each(|side| side.wait(&main.record()?))?;
        for (stream, output) in [main].into_iter().chain(sides).zip(outputs) {
            for _ in 0..LAUNCHES / branches {
                let args = (&input, &input, &mut *output, 1u32);
                stream.launch(&rig.add, Grid::threads(LEN), args)?;
            }
        }
        sides.iter().try_for_each(|side| main.wait(&side.record()?))
    };
    let graph = main.capture(|s| step(s, &mut outputs))?;
    main.replay(&graph)?;
    for output in &outputs {
        assert_eq!(main.download(output)?.wait()?, [2.0; LEN]);
    }

    let peers = (0..branches).map(|_| rig.context.new_stream());
    let peers = peers.collect::<Result<Vec<_>, _>>()?;
    let memory = (0..=branches).map(|_| peers[0].alloc_zeros::<f32>(LEN));
    let memory = memory.collect::<Result<Vec<_>, _>>()?;
    let addresses = Vec::from_iter(memory.iter().map(|slice| address(slice, &peers[0])));
    let event = rig.context.new_event(None)?;
    rig.context.synchronize()?;
    let follow = |waiter: &Arc<CudaStream>, stream: &Arc<CudaStream>| -> Outcome {
        event.record(stream)?;
        Ok(waiter.wait(&event)?)
    };
    let raw_step = || -> Outcome {
        peers[1..]
            .iter()
            .try_for_each(|side| follow(side, &peers[0]))?;
        for (stream, &output) in peers.iter().zip(&addresses[1..]) {
            for _ in 0..LAUNCHES / branches {
                let buffers = [addresses[0], addresses[0], output];
                // SAFETY: the buffers have `LEN` floats, and each stream writes its own.
                unsafe { rig.raw_launch(stream.cu_stream(), buffers, LEN, 1) }?;
            }
        }
        peers[1..]
            .iter()
            .try_for_each(|side| follow(&peers[0], side))
    };
    let (peer, mut template, mut raw_graph) = (peers[0].cu_stream(), null_mut(), null_mut());
    // SAFETY: the stream is alive, its context is current, and the outputs outlive the calls.
    unsafe {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        sys::cuStreamBeginCapture_v2(peer, mode).result()?;
        raw_step()?;
        sys::cuStreamEndCapture(peer, &mut template).result()?;
        sys::cuGraphInstantiateWithFlags(&mut raw_graph, template, 0).result()?;
    }
    // SAFETY: the graph and its memory are alive, and the stream is idle when they go.
    let launch = || unsafe { sys::cuGraphLaunch(raw_graph, peer) }.result();
    // SAFETY: the stream is alive.
    let sync = || unsafe { sys::cuStreamSynchronize(peer) }.result();

    compare(
        title,
        101,
        None,
        &mut [
            ("raw graph", &mut || each(20, || Ok(launch().and(sync())?))),
            ("raw launches", &mut || {
                each(20, || raw_step().and(Ok(sync()?)))
            }),
            ("gpulane replay", &mut || {
                each(20, || Ok(main.replay(&graph).and(main.sync())?))
            }),
            ("gpulane launches", &mut || {
                each(20, || Ok(step(main, &mut outputs).and(main.sync())?))
            }),
        ],
    )
    .map(drop)
}
