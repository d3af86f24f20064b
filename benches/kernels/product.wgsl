// y = a × b for n × n matrices, which lie one after the other in `x`; n is a multiple of 64.
// A workgroup computes 64 × 64 of y, and an invocation 4 × 4.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> a: array<array<f32, 16>, 64>;
var<workgroup> b: array<array<f32, 64>, 16>;

@compute @workgroup_size(16, 16)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) me: vec3<u32>) {
    var sums: array<array<f32, 4>, 4>;
    for (var start = 0u; start < n; start += 16) {
        for (var i = 0u; i < 4; i++) {
            a[me.y + 16 * i][me.x] = x[(group.y * 64 + me.y + 16 * i) * n + start + me.x];
            b[me.y][me.x + 16 * i] = x[(n + start + me.y) * n + group.x * 64 + me.x + 16 * i];
        }
        workgroupBarrier();
        for (var k = 0u; k < 16; k++) {
            for (var i = 0u; i < 4; i++) {
                for (var j = 0u; j < 4; j++) {
                    sums[i][j] += a[me.y * 4 + i][k] * b[k][me.x * 4 + j];
                }
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 4; i++) {
        for (var j = 0u; j < 4; j++) {
            y[(group.y * 64 + me.y * 4 + i) * n + group.x * 64 + me.x * 4 + j] = sums[i][j];
        }
    }
}
