// The steps from each of 1 to n down to 1, in workgroups of one as a first kernel often has them.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var value = n - id.x;
    var steps = 0u;
    while value > 1 {
        if value % 2 == 0 { value /= 2; } else { value = 3 * value + 1; }
        steps++;
    }
    y[id.x] = f32(steps);
}
