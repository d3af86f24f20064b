//! The memory that a graph takes for temporaries.

use gpu_core::{Grid, NativeKernel, Result};
use gpu_testkit::Null;

#[test]
fn the_captured_launches_of_one_stream_share_their_scratch() -> Result<()> {
    let stream = Null::default().device()?.stream("main")?;
    let declaration = NativeKernel::cuda("", "increment")
        .writes::<u32>("x")
        .scratch("first", 1000)
        .scratch("second", 1000);
    // SAFETY: the backend runs nothing.
    let increment = unsafe { declaration.declare() }?;
    let mut x = stream.zeros::<u32>(1)?;
    let graph = stream
        .capture(|s| (0..10).try_for_each(|_| s.launch(&increment, Grid::threads(1), (&mut x,))))?;
    assert_eq!(stream.device().pool().stats().in_use, 4 + 2 * 1000);
    stream.replay(&graph)
}
