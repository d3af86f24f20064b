// Each workgroup sums its share of `x`.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> sums: array<f32>;
var<workgroup> partial: array<f32, 256>;

@compute @workgroup_size(256)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) me: u32,
) {
    var sum = 0.0;
    for (var i = group.x * 256 + me; i < n; i += groups.x * 256) {
        sum += x[i];
    }
    partial[me] = sum;
    workgroupBarrier();
    for (var half = 128u; half > 0; half /= 2) {
        if me < half { partial[me] += partial[me + half]; }
        workgroupBarrier();
    }
    if me == 0 { sums[group.x] = partial[0]; }
}
