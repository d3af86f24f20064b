//! Small launches to completion, one by one and as a graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use gpulane::{Buffer, Grid, Stream};

use crate::Outcome;
use crate::rig::{BLOCK, Rig};
use crate::timing::{compare, each};

const LAUNCHES: usize = 100;
const LEN: usize = BLOCK as usize;

/// Both sides take turns among this many graphs on the same buffers, so that neither gains from
/// where one graph or buffer happens to lie.
const INSTANCES: usize = 7;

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
    let graphs = (0..INSTANCES).map(|_| main.capture(|s| step(s, &mut outputs)));
    let graphs = graphs.collect::<Result<Vec<_>, _>>()?;
    main.replay(&graphs[0])?;
    for output in &outputs {
        assert_eq!(main.download(output)?.wait()?, [2.0; LEN]);
    }

    let peers = (0..branches).map(|_| rig.context.new_stream());
    let peers = peers.collect::<Result<Vec<_>, _>>()?;
    let addresses = [&input].into_iter().chain(&outputs).map(|buffer| {
        // SAFETY: this queues nothing. The raw work on the buffers runs only while gpulane's streams
        // are idle, and ends before they are used again.
        unsafe { main.external((buffer,), |raw| Ok(raw.pointer::<f32>(0)?.addr() as u64)) }
    });
    let addresses = addresses.collect::<Result<Vec<_>, _>>()?;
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
    let (peer, mut template) = (peers[0].cu_stream(), null_mut());
    let mut raw_graphs = [null_mut(); INSTANCES];
    // SAFETY: the stream is alive, its context is current, and the outputs outlive the calls.
    unsafe {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        sys::cuStreamBeginCapture_v2(peer, mode).result()?;
        raw_step()?;
        sys::cuStreamEndCapture(peer, &mut template).result()?;
        for graph in &mut raw_graphs {
            sys::cuGraphInstantiateWithFlags(graph, template, 0).result()?;
        }
    }
    // SAFETY: the graph and its memory are alive, and the stream is idle when they go.
    let launch = |graph| unsafe { sys::cuGraphLaunch(graph, peer) }.result();
    // SAFETY: the stream is alive.
    let sync = || unsafe { sys::cuStreamSynchronize(peer) }.result();

    let (mut graphs, mut raw_graphs) = (graphs.iter().cycle(), raw_graphs.iter().cycle());
    compare(
        title,
        101,
        None,
        &mut [
            ("raw graph", &mut || {
                let graph = *raw_graphs.next().expect("it cycles");
                each(20, || Ok(launch(graph).and(sync())?))
            }),
            ("raw launches", &mut || {
                each(20, || raw_step().and(Ok(sync()?)))
            }),
            ("gpulane replay", &mut || {
                let graph = graphs.next().expect("it cycles");
                each(20, || Ok(main.replay(graph).and(main.sync())?))
            }),
            ("gpulane launches", &mut || {
                each(20, || Ok(step(main, &mut outputs).and(main.sync())?))
            }),
        ],
    )
    .map(drop)
}
