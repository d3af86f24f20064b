// One workgroup for each row of n values.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> partial: array<f32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) me: u32) {
    let row = group.x * n;
    var most = -3.0e38;
    for (var i = me; i < n; i += 256) { most = max(most, x[row + i]); }
    partial[me] = most;
    workgroupBarrier();
    for (var half = 128u; half > 0; half /= 2) {
        if me < half { partial[me] = max(partial[me], partial[me + half]); }
        workgroupBarrier();
    }
    most = partial[0];
    workgroupBarrier();

    var sum = 0.0;
    for (var i = me; i < n; i += 256) { sum += exp(x[row + i] - most); }
    partial[me] = sum;
    workgroupBarrier();
    for (var half = 128u; half > 0; half /= 2) {
        if me < half { partial[me] += partial[me + half]; }
        workgroupBarrier();
    }
    let scale = 1.0 / partial[0];
    for (var i = me; i < n; i += 256) { y[row + i] = exp(x[row + i] - most) * scale; }
}
