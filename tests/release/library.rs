//! A library that enables no backend, and tests itself on the simulator. `scripts/check-release`
//! builds it with this manifest:
//!
//! ```toml
//! [dependencies]
//! gpulane = { version = "0.1", default-features = false }
//!
//! [dev-dependencies]
//! gpulane = { version = "0.1", default-features = false, features = ["mock"] }
//! ```

use gpulane::{Buffer, Grid, Kernel, Result, Stream};

const SQUARE: &str = "
    @group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @compute @workgroup_size(64)
    fn square(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&x) { x[id.x] *= x[id.x]; }
    }";

/// Squares each element, on whatever device the caller's stream has.
pub fn square(stream: &Stream, x: &mut Buffer<f32>) -> Result<()> {
    gpulane::range!();
    let grid = Grid::threads(x.len());
    stream.launch(&Kernel::wgsl(SQUARE, "square")?, grid, (x,))
}

#[cfg(test)]
mod tests {
    use gpulane::mock::Mock;
    use gpulane::{Device, ErrorKind, Waits};

    use super::*;

    fn squares(device: &Device) -> Result<Vec<f32>> {
        let (copies, compute) = (device.stream("copies")?, device.stream("compute")?);
        let mut x = copies.upload(&[2.0, -3.0])?;
        square(&compute, &mut x)?;
        compute.download(&x)?.wait()
    }

    #[test]
    fn the_squares_are_right_on_every_schedule() {
        Mock::builder().check(|mock| {
            assert_eq!(squares(&mock.device(0)?)?, [4.0, 9.0]);
            Ok(())
        });
    }

    #[test]
    fn a_caller_that_places_its_own_waits_is_told_of_the_race() -> Result<()> {
        let mock = Mock::builder().build();
        let strict = mock.device(0)?.with_waits(Waits::Explicit);
        assert_eq!(squares(&strict).unwrap_err().kind(), ErrorKind::Race);
        Ok(())
    }
}
