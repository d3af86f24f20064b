//! The memory that launches take for scratch.

use gpu_core::{Buffer, Grid, NativeKernel, Result, Stream};
use gpu_testkit::Null;

/// Launches a kernel with two pieces of scratch ten times.
fn launch_ten(stream: &Stream, x: &mut Buffer<u32>) -> Result<()> {
    let declaration = NativeKernel::cuda("", "increment")
        .writes::<u32>("x")
        .scratch("first", 1024)
        .scratch("second", 1024);
    // SAFETY: the backend runs nothing.
    let increment = unsafe { declaration.declare() }?;
    (0..10).try_for_each(|_| stream.launch(&increment, Grid::threads(1), (&mut *x,)))
}

#[test]
fn the_captured_launches_of_one_stream_share_their_scratch() -> Result<()> {
    let stream = Null::default().device()?.stream("main")?;
    let mut x = stream.zeros(1)?;
    let graph = stream.capture(|s| launch_ten(s, &mut x))?;
    assert_eq!(stream.device().pool().stats().reserved, 256 + 2 * 1024);
    stream.replay(&graph)
}

#[test]
fn the_held_launches_of_one_stream_share_their_scratch() -> Result<()> {
    let stream = Null::default().device()?.stream("main")?;
    let (mut x, _hold) = (stream.zeros(1)?, stream.hold()?);
    launch_ten(&stream, &mut x)?;
    assert_eq!(stream.device().pool().stats().reserved, 256 + 2 * 1024);
    Ok(())
}
