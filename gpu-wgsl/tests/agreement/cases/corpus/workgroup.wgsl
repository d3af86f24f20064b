// Workgroup memory starts at zero in every workgroup, and barriers order it and storage.
struct Shared { flags: array<bool, 7>, total: u32, points: array<vec3<u32>, 64> }
@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<vec4<u32>>;
var<workgroup> sums: array<u32, 64>;
var<workgroup> rounds: u32;
var<workgroup> state: Shared;
var<workgroup> large: array<u32, 3001>;

fn scan(local: u32) {
    for (var stride = 1u; stride < 64; stride *= 2) {
        var earlier = 0u;
        if local >= stride { earlier = sums[local - stride]; }
        workgroupBarrier();
        sums[local] += earlier;
        workgroupBarrier();
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let x = data[id.x];
    var zero = sums[63 - local] + state.points[local].z + u32(state.flags[local % 7]) + rounds;
    for (var i = local; i < 3001; i += 64) { zero += large[3000 - i]; }
    workgroupBarrier();
    for (var i = local; i < 3001; i += 64) { large[i] = i + 1; }
    sums[local] = x;
    state.points[local] = vec3(x, local, 1);
    if local < 7 { state.flags[local] = x % 2 == 1; }
    if local == 5 { rounds = x % 3 + 1; }
    let count = workgroupUniformLoad(&rounds);
    for (var round = 0u; round < count; round++) { scan(local); }

    data[id.x] = sums[local];
    storageBarrier();
    let flags = workgroupUniformLoad(&state.flags);
    out[id.x] = vec4(zero, data[id.x ^ 33], state.points[63 - local].x + large[x % 3001], u32(flags[local % 7]));
}
