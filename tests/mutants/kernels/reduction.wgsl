// The sum and the largest of n numbers.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<atomic<u32>>;
var<workgroup> sums: array<u32, 128>;
var<workgroup> largest: atomic<u32>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    var sum = 0u;
    for (var turn = 0u; turn < 2; turn++) {
        let i = (group.x * 2 + turn) * 128 + me;
        if i < n {
            sum += x[i];
            atomicMax(&largest, x[i]);
        }
    }
    sums[me] = sum;
    workgroupBarrier();
    for (var half = 64u; half > 0; half /= 2) {
        if me < half { sums[me] += sums[me + half]; }
        workgroupBarrier();
    }
    if me == 0 {
        atomicAdd(&y[0], sums[0]);
        atomicMax(&y[1], atomicLoad(&largest));
    }
}
