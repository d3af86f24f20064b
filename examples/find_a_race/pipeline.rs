//! The code under test: it adds up batches, and uploads one while a kernel works on another.

use gpulane::{Device, Event, Grid, Kernel, Result};

pub const BATCH: usize = 256;

const ADD: &str = "
    @group(0) @binding(0) var<storage> batch: array<u32>;
    @group(0) @binding(1) var<storage, read_write> totals: array<u32>;
    @compute @workgroup_size(64)
    fn add(@builtin(global_invocation_id) id: vec3<u32>) {
        totals[id.x] += batch[id.x];
    }";

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Buggy,
    Fixed,
}

pub fn add_up(device: &Device, batches: &[[u32; BATCH]], version: Version) -> Result<Vec<u32>> {
    let add = Kernel::wgsl(ADD, "add")?;
    let (copies, compute) = (device.stream("copies")?, device.stream("compute")?);
    let mut totals = compute.zeros::<u32>(BATCH)?;
    let mut slots = [
        copies.empty::<u32>(BATCH)?.named("even slot"),
        copies.empty::<u32>(BATCH)?.named("odd slot"),
    ];
    let mut consumed: [Option<Event>; 2] = [None, None];

    for (index, batch) in batches.iter().enumerate() {
        let (slot, consumed) = (&mut slots[index % 2], &mut consumed[index % 2]);
        // The fix: a slot is free only when the kernel that reads it is done.
        if let (Version::Fixed, Some(consumed)) = (version, &consumed) {
            copies.wait(consumed)?;
        }
        copies.write(batch, &mut *slot)?;
        compute.wait(&copies.record()?)?;
        compute.launch(&add, Grid::threads(BATCH), (&*slot, &mut totals))?;
        *consumed = Some(compute.record()?);
    }
    compute.download(&totals)?.wait()
}
