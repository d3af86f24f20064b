//! Pages of a cache that go to the host and back as one call, alone and beside another stream's step.

use std::cell::RefCell;
use std::time::Instant;

use gpulane::{AsSlice, AsSliceMut, Grid, Kernel, Run, SliceMut, Stream};

use crate::Outcome;
use crate::rig::Rig;
use crate::timing::{compare, each};

const PAGES: usize = 4096;
/// The floats of a page of 32 KiB.
const PAGE: usize = 8192;
const ALL: usize = PAGES * PAGE;

/// Half of the pages of one side, in no order, each to some page of the other.
fn pages() -> Vec<Run> {
    let place = |page: usize, step: usize| page * step % (2 * PAGES) * PAGE;
    let run = |page| Run {
        from: place(page, 2_654_435_761),
        to: place(page, 40_503),
        len: PAGE,
    };
    (0..PAGES).map(run).collect()
}

fn timed(stream: &Stream, mut call: impl FnMut() -> gpulane::Result<()>) -> Outcome<f64> {
    // The first call also clears the buffers' histories of another contender's 4,096 copies.
    call().and_then(|()| stream.sync())?;
    each(1, || Ok(call().and_then(|()| stream.sync())?))
}

fn compare_copies<To: AsSliceMut<Element = f32>>(
    (title, stream): (&str, &Stream),
    from: impl AsSlice<Element = f32>,
    to: &mut To,
) -> Outcome {
    let (from, to, runs) = (from.as_slice(), RefCell::new(to), pages());
    let copy = |run: &Run| {
        let mut to = to.borrow_mut();
        let to = to.as_slice_mut().into_part(run.to..run.to + run.len)?;
        stream.copy(from.slice(run.from..run.from + run.len)?, to)
    };
    let all = Run {
        from: 0,
        to: 0,
        len: ALL,
    };
    compare(
        &format!("4,096 pages of 32 KiB, {title}"),
        9,
        None,
        &mut [
            ("one copy of as many bytes", &mut || {
                timed(stream, || copy(&all))
            }),
            ("a copy for each page", &mut || {
                timed(stream, || runs.iter().try_for_each(copy))
            }),
            ("copy_many", &mut || {
                timed(stream, || {
                    stream.copy_many(from, &mut **to.borrow_mut(), &runs)
                })
            }),
        ],
    )
    .map(drop)
}

/// Reads and writes the second half of the cache, for about half a millisecond.
const STEP: &str = "
    @group(0) @binding(0) var<storage, read_write> cache: array<vec4f>;
    @compute @workgroup_size(256) fn step(@builtin(global_invocation_id) id: vec3u) {
        cache[arrayLength(&cache) / 2u + id.x] += 1.0;
    }";

fn beside_a_step(rig: &Rig) -> Outcome {
    let (compute, swaps) = (rig.device.stream("compute")?, rig.device.stream("swaps")?);
    let (step, runs) = (Kernel::wgsl(STEP, "step")?, pages());
    let mut host = rig.device.pinned::<f32>(2 * ALL)?;
    let (mut owned, shared) = (
        compute.zeros::<f32>(4 * ALL)?,
        compute.zeros::<f32>(4 * ALL)?.into_concurrent(),
    );
    let mut run = |mut cache: SliceMut<'_, f32>, swap: bool| -> Outcome<f64> {
        if swap {
            swaps.copy_many(&cache, &mut host, &runs)?;
        }
        let start = Instant::now();
        for _ in 0..3 {
            compute.launch(&step, Grid::threads(2 * ALL / 4), (&mut cache,))?;
        }
        compute.sync()?;
        let time = start.elapsed().as_secs_f64();
        swaps.sync()?;
        Ok(time)
    };
    let run = RefCell::new(&mut run);
    let owned = RefCell::new(&mut owned);
    compare(
        "A step over a cache while other pages go to the host",
        9,
        None,
        &mut [
            ("with no swap", &mut || {
                run.borrow_mut()(owned.borrow_mut().as_slice_mut(), false)
            }),
            ("with no swap, through a view", &mut || {
                run.borrow_mut()(shared.all().into(), false)
            }),
            ("on the buffer", &mut || {
                run.borrow_mut()(owned.borrow_mut().as_slice_mut(), true)
            }),
            ("through a concurrent view", &mut || {
                run.borrow_mut()(shared.all().into(), true)
            }),
        ],
    )
    .map(drop)
}

pub fn run(rig: &Rig) -> Outcome {
    let stream = rig.device.stream("pages")?;
    let values = Vec::from_iter((0..2 * ALL).map(|at| (at / PAGE) as f32));
    let (cache, mut other) = (stream.upload(&values)?, stream.zeros::<f32>(2 * ALL)?);
    let mut host = rig.device.pinned::<f32>(2 * ALL)?;
    compare_copies(("to the host", &stream), &cache, &mut host)?;
    compare_copies(("from the host", &stream), &host, &mut other)?;
    compare_copies(("within the device", &stream), &cache, &mut other)?;

    stream.copy_many(&cache, &mut host, &pages())?;
    let landed = host.read()?;
    let is_right = |run: &Run| landed[run.to..][..PAGE] == values[run.from..][..PAGE];
    assert!(pages().iter().all(is_right));
    beside_a_step(rig)
}
