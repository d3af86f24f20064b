// The softmax of rows of n numbers, one to a workgroup. The output holds the exponentials meanwhile.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> partial: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    let row = group.x * n;
    var most = -3.0e38;
    for (var i = me; i < n; i += 128) { most = max(most, x[row + i]); }
    partial[me] = most;
    workgroupBarrier();
    for (var half = 64u; half > 0; half /= 2) {
        if me < half { partial[me] = max(partial[me], partial[me + half]); }
        workgroupBarrier();
    }
    most = partial[0];
    workgroupBarrier();

    for (var i = me; i < n; i += 128) { y[row + i] = exp(x[row + i] - most); }
    storageBarrier();
    var sum = 0.0;
    for (var i = 127 - me; i < n; i += 128) { sum += y[row + i]; }
    partial[me] = sum;
    workgroupBarrier();
    for (var half = 64u; half > 0; half /= 2) {
        if me < half { partial[me] += partial[me + half]; }
        workgroupBarrier();
    }
    storageBarrier();
    for (var i = me; i < n; i += 128) { y[row + i] /= partial[0]; }
}
