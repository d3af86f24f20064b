//! Calls that must cost next to nothing beside a launch, and launches from many threads.

use std::hint::black_box;
use std::sync::Barrier;

use gpulane::{Buffer, Device, Grid, Kernel, Mirrored, MirroredProduct, Stream, range};

use crate::Outcome;
use crate::rig::{BLOCK, Rig, address};
use crate::timing::{compare, each};

const LEN: usize = BLOCK as usize;

struct Gains(Vec<f32>);

impl MirroredProduct for Gains {
    type OnDevice = Buffer<f32>;

    fn to_device(&self, stream: &Stream) -> gpulane::Result<Buffer<f32>> {
        stream.upload(&self.0)
    }
}

/// The slowest of `threads` threads, which start timing together when they pass the barrier.
pub fn together(threads: usize, work: impl Fn(&Barrier) -> Outcome<f64> + Sync) -> Outcome<f64> {
    let barrier = Barrier::new(threads);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads)
            .map(|_| scope.spawn(|| work(&barrier)))
            .collect();
        threads.into_iter().try_fold(0.0, |slowest: f64, thread| {
            Ok(slowest.max(thread.join().expect("no thread panics")?))
        })
    })
}

fn launches(device: &Device, add: &Kernel, start: &Barrier) -> Outcome<f64> {
    let stream = device.stream("thread")?;
    let (a, mut c) = (stream.zeros::<f32>(LEN)?, stream.zeros::<f32>(LEN)?);
    start.wait();
    let time = each(500, || {
        Ok(stream.launch(add, Grid::threads(LEN), (&a, &a, &mut c, 1u32))?)
    })?;
    stream.sync()?;
    Ok(time)
}

/// The driver's handles work from any thread.
pub struct Shared<'a>(pub &'a Rig);
// SAFETY: all that keeps a `Rig` from being `Sync` is the handle of a function.
unsafe impl Sync for Shared<'_> {}

fn raw_launches(Shared(rig): &Shared<'_>, start: &Barrier) -> Outcome<f64> {
    let stream = rig.context.new_stream()?;
    let (a, c) = (
        stream.alloc_zeros::<f32>(LEN)?,
        stream.alloc_zeros::<f32>(LEN)?,
    );
    let buffers = [&a, &a, &c].map(|buffer| address(buffer, &stream));
    start.wait();
    // SAFETY: the buffers have `LEN` floats, and only this stream uses them.
    let time = each(500, || unsafe {
        rig.raw_launch(stream.cu_stream(), buffers, LEN, 1)
    })?;
    stream.synchronize()?;
    Ok(time)
}

pub fn run(rig: &Rig) -> Outcome {
    let (device, add, shared) = (&rig.device, &rig.add, &Shared(rig));
    let gains = Mirrored::new(Gains(vec![1.0; LEN]));
    let get = |start: &Barrier| {
        let stream = device.stream("get")?;
        gains.get(&stream)?;
        start.wait();
        each(1_000_000, || {
            Ok(black_box(black_box(&gains).get(black_box(&stream))).map(drop)?)
        })
    };
    let mut ranges = || {
        each(1_000_000, || {
            let layer = black_box(3);
            range!("layer {layer}");
            Ok(())
        })
    };
    let times = compare(
        "Beside one launch",
        21,
        None,
        &mut [
            ("raw cuLaunchKernel", &mut || {
                together(1, |start| raw_launches(shared, start))
            }),
            ("Mirrored::get, 1 thread", &mut || together(1, get)),
            ("Mirrored::get, 8 threads", &mut || together(8, get)),
            ("range! with nothing listening", &mut ranges),
        ],
    )?;
    let shares: Vec<_> = times[1..]
        .iter()
        .map(|time| format!("{:.2} ns = {:.3}%", time * 1e9, 100.0 * time / times[0]))
        .collect();
    println!("  that is: {}", shares.join(", "));

    compare(
        "Launch from 8 threads, each on its own stream",
        21,
        None,
        &mut [
            ("raw cuLaunchKernel", &mut || {
                together(8, |start| raw_launches(shared, start))
            }),
            ("gpulane", &mut || {
                together(8, |start| launches(device, add, start))
            }),
        ],
    )
    .map(drop)
}
