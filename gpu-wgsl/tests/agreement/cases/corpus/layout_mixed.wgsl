// Scalars of two, four and eight bytes side by side.
enable f16, wgpu_f64;
struct Mixed { a: f16, b: f64, c: vec3<f16>, d: f16, e: vec2<u64>, f: mat2x3<f16>, g: i64, h: vec3<f64>, i: u32 }
@group(0) @binding(0) var<uniform> scale: vec2<f16>;
@group(0) @binding(1) var<storage> input: array<Mixed>;
@group(0) @binding(2) var<storage, read_write> out: array<Mixed>;
@group(0) @binding(3) var<storage, read_write> halves: array<f16>;
var<workgroup> staged: array<Mixed, 64>;
const thirds = array(0.25h, 0.5h, -1.5h);
const one = 1.0h;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    staged[local] = input[id.x];
    staged[local].d = thirds[local % 3] + one;
    workgroupBarrier();
    var mixed = staged[63 - local];
    mixed.c = mixed.f * scale;
    mixed.e[local % 2] += 0xFFFFFFFFlu;
    mixed.h[local % 3] = mixed.b * 1.5lf;
    mixed.g += i64(mixed.i) + i64(vec2<u64>(vec2(i32(mixed.i))).y >> 1);
    mixed.g -= -9223372036854775807li;
    out[id.x] = mixed;
    halves[id.x] *= mixed.a;
}
