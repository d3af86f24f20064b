//! Reductions of the 8-bit floats, which have too few digits for the model's values.

use gpulane::mock::Mock;
use gpulane::{Collective, Number, Reduce, Result, Stream, f8e4m3, f8e5m2};
use libtest_mimic::Trial;

use crate::harness::tests;

pub fn tests() -> Vec<Trial> {
    tests![the_simulator_reduces_both_kinds_and_saturates]
}

fn the_simulator_reduces_both_kinds_and_saturates() -> Result<()> {
    let mock = Mock::builder().devices(2).build();
    let ranks = mock.ranks(|world| reduce_both(world, &world.device().stream("main")?));
    ranks.into_iter().collect()
}

/// As one of two ranks.
pub fn reduce_both(world: &Collective, stream: &Stream) -> Result<()> {
    reduce(world, stream, f8e4m3::from_f32, 448.0)?;
    reduce(world, stream, f8e5m2::from_f32, 57344.0)
}

fn reduce<T: Number + Into<f32>>(
    world: &Collective,
    stream: &Stream,
    narrow: fn(f32) -> T,
    max: f32,
) -> Result<()> {
    let inputs = [[1.0, -3.0, 0.25, max], [2.0, 0.5, -1.0, max]][world.rank()];
    for (reduce, expected) in [
        (Reduce::Sum, &[3.0, -2.5, -0.75, max][..]),
        (Reduce::Product, &[2.0, -1.5, -0.25, max]),
        (Reduce::Min, &[1.0, -3.0, -1.0, max]),
        (Reduce::Max, &[2.0, 0.5, 0.25, max]),
        // Whether an average saturates depends on when the backend divides.
        (Reduce::Average, &[1.5, -1.25, -0.375]),
    ] {
        let mut x = stream.upload(&inputs.map(narrow)[..expected.len()])?;
        world.all_reduce(stream, &mut x, reduce)?;
        let result = stream.download(&x)?.wait()?;
        let result: Vec<f32> = result.into_iter().map(Into::into).collect();
        assert_eq!(result, expected, "{reduce} of {}", T::TYPE);
    }
    Ok(())
}
