// Sorts each 128 numbers.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<u32>;
var<workgroup> keys: array<u32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) me: u32) {
    var key = 0xFFFFFFFFu;
    if id.x < n { key = x[id.x]; }
    keys[me] = key;
    workgroupBarrier();
    for (var run = 2u; run <= 128; run *= 2) {
        for (var distance = run / 2; distance > 0; distance /= 2) {
            let other = me ^ distance;
            if me < other {
                let pair = vec2(keys[me], keys[other]);
                if (pair.x > pair.y) == ((me & run) == 0) {
                    keys[me] = pair.y;
                    keys[other] = pair.x;
                }
            }
            workgroupBarrier();
        }
    }
    if id.x < n { y[id.x] = keys[me]; }
}
