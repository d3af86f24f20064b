// The product of two n × n matrices, which lie one after the other, in tiles of 16 × 16.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> a: array<array<f32, 16>, 16>;
var<workgroup> b: array<array<f32, 16>, 16>;

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_id) me: vec3u) {
    var sum = 0.0;
    for (var first = 0u; first < n; first += 16) {
        var pair = vec2f();
        if id.y < n && first + me.x < n { pair.x = x[id.y * n + first + me.x]; }
        if first + me.y < n && id.x < n { pair.y = x[(n + first + me.y) * n + id.x]; }
        a[me.y][me.x] = pair.x;
        b[me.y][me.x] = pair.y;
        workgroupBarrier();
        for (var k = 0u; k < 16; k++) { sum += a[me.y][k] * b[k][me.x]; }
        workgroupBarrier();
    }
    if id.y < n && id.x < n { y[id.y * n + id.x] = sum; }
}
