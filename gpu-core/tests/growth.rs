//! How the core's bookkeeping grows with the job.

use gpu_core::{Device, Result, Stream, Strided};
use gpu_testkit::Null;
use gpu_testkit::heap::{self, CountingHeap};

#[global_allocator]
static HEAP: CountingHeap = CountingHeap::EachThread;

/// Each of `streams` streams reads a buffer that another then writes, twice over.
fn serve(device: &Device, streams: usize) -> Result<()> {
    let main = device.stream("main")?;
    let mut weights = main.zeros::<u32>(1)?;
    let request = |_| {
        device
            .stream("request")
            .and_then(|stream| Ok((stream.zeros::<u32>(1)?, stream)))
    };
    let mut requests = (0..streams)
        .map(request)
        .collect::<Result<Vec<(_, Stream)>>>()?;
    for _ in 0..2 {
        for (y, stream) in &mut requests {
            stream.copy(&weights, y)?;
        }
        main.fill(&mut weights, 1)?;
    }
    main.sync()
}

#[test]
fn ten_times_the_live_streams_take_about_ten_times_the_heap() -> Result<()> {
    let [few, many] =
        [500, 5_000].map(|streams| heap::peak_of(|| serve(&Null::default().device()?, streams)));
    let (few, many) = (few?, many?);
    assert!(many <= 15 * few, "{few} and {many} bytes");
    Ok(())
}

#[test]
fn dropped_streams_whose_work_nobody_observes_take_no_heap_for_good() -> Result<()> {
    let device = Null::default().device()?;
    let mut x = device.stream("first")?.zeros::<u32>(1)?;
    let peak = heap::peak_of(|| {
        (0..5_000).try_for_each(|value| device.stream("brief")?.fill(&mut x, value))
    })?;
    assert!(peak < 64 << 10, "{peak} bytes");
    Ok(())
}

#[test]
fn a_copy_of_a_million_rows_takes_no_heap_for_them() -> Result<()> {
    const ROWS: usize = 1_000_000;
    let stream = Null::default().device()?.stream("main")?;
    let (x, mut y) = (
        stream.zeros::<u32>(2 * ROWS)?,
        stream.zeros::<u32>(2 * ROWS)?,
    );
    let column = Strided::new(ROWS, 1).source_pitch(2).destination_pitch(2);
    let peak = heap::peak_of(|| {
        stream.copy_2d(&x, &mut y, column)?;
        stream.copy_2d(&x, y.slice_mut(1..)?, column)?;
        stream
            .device()
            .stream("other")?
            .copy(&y, &mut stream.empty(2 * ROWS)?)
    })?;
    assert!(peak < 64 << 10, "{peak} bytes");
    Ok(())
}
