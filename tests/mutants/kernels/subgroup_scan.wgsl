// An inclusive prefix sum of each 128 numbers, by shuffles in subgroups of any size.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<u32>;
var<workgroup> totals: array<u32, 32>;

@compute @workgroup_size(128)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) part: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) size: u32,
) {
    let i = group.x * 128 + part * size + lane;
    var sum = 0u;
    if i < n { sum = x[i]; }
    for (var step = 1u; step < size; step *= 2) {
        let other = subgroupShuffleUp(sum, step);
        if lane >= step { sum += other; }
    }
    if lane == size - 1 { totals[part] = sum; }
    workgroupBarrier();
    if part + lane == 0 {
        for (var k = 1u; k < 128 / size; k++) { totals[k] += totals[k - 1]; }
    }
    workgroupBarrier();
    if part > 0 { sum += totals[part - 1]; }
    if i < n { y[i] = sum; }
}
