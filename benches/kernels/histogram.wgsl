// Counts values from 0 to 1 in 256 bins, first in workgroup memory.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> bins: array<atomic<u32>>;
var<workgroup> local: array<atomic<u32>, 256>;

@compute @workgroup_size(256)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) me: u32,
) {
    for (var i = group.x * 256 + me; i < n; i += groups.x * 256) {
        atomicAdd(&local[min(u32(x[i] * 256), 255)], 1);
    }
    workgroupBarrier();
    atomicAdd(&bins[me], atomicLoad(&local[me]));
}
