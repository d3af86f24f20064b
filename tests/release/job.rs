//! A user's first program. `scripts/check-release` builds it in a crate of its own.

use gpulane::{Grid, Kernel, Reduce, Result, range};

const SAXPY: &str = "
    @group(0) @binding(0) var<uniform> a: f32;
    @group(0) @binding(1) var<storage> x: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(64)
    fn saxpy(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&y) { y[id.x] += a * x[id.x]; }
    }";

fn main() -> Result<()> {
    let world = gpulane::world()?;
    let stream = world.device().stream("main")?;
    let saxpy = Kernel::wgsl(SAXPY, "saxpy")?;
    let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    let mut y = stream.upload(&[10.0f32; 3])?;
    for _ in 0..2 {
        range!("saxpy");
        stream.launch(&saxpy, Grid::threads(3), (2.0f32, &x, &mut y))?;
    }
    world.all_reduce(&stream, &mut y, Reduce::Sum)?;
    println!("{:?}", stream.download(&y)?.wait()?);
    Ok(())
}
