// Sorts each 128 numbers, which are below 64.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<u32>;
var<workgroup> counts: array<atomic<u32>, 64>;
var<workgroup> cursors: array<atomic<u32>, 64>;
var<workgroup> sorted: array<u32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) me: u32) {
    if id.x < n {
        atomicAdd(&counts[x[id.x]], 1u);
    }
    workgroupBarrier();
    if me < 64 {
        var start = 0u;
        for (var key = 0u; key < me; key++) { start += atomicLoad(&counts[key]); }
        atomicStore(&cursors[me], start);
    }
    workgroupBarrier();
    if id.x < n {
        let key = x[id.x];
        let place = atomicAdd(&cursors[key], 1u);
        sorted[place] = key;
    }
    workgroupBarrier();
    if id.x < n { y[id.x] = sorted[me]; }
}
