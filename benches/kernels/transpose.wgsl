// Transposes an n × n matrix through padded 32 × 32 tiles.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> tile: array<array<f32, 33>, 32>;

@compute @workgroup_size(32, 8)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) me: vec3<u32>) {
    for (var j = 0u; j < 32; j += 8) {
        let row = group.y * 32 + me.y + j;
        let column = group.x * 32 + me.x;
        if row < n && column < n { tile[me.y + j][me.x] = x[row * n + column]; }
    }
    workgroupBarrier();
    for (var j = 0u; j < 32; j += 8) {
        let row = group.x * 32 + me.y + j;
        let column = group.y * 32 + me.x;
        if row < n && column < n { y[row * n + column] = tile[me.x][me.y + j]; }
    }
}
