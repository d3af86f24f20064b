// Reductions along a row, for the kernels that are compiled together with this file.
//
// A workgroup is LANES × 4 threads: `id.y` is the row, and `id.x` the lane, which takes every
// LANES-th vector of it. Subgroup operations would be shorter, but their size is not portable.

const LANES = 16u;

var<workgroup> shares: array<array<f32, LANES>, 4>;

// Every lane's value.
fn exchange(id: vec3u, mine: f32) -> array<f32, LANES> {
    shares[id.y % 4][id.x % LANES] = mine;
    workgroupBarrier();
    let all = shares[id.y % 4];
    workgroupBarrier();
    return all;
}

fn row_sum(id: vec3u, mine: vec4f) -> f32 {
    let all = exchange(id, mine.x + mine.y + mine.z + mine.w);
    var sum = 0.0;
    for (var lane = 0u; lane < LANES; lane++) { sum += all[lane]; }
    return sum;
}

fn row_max(id: vec3u, mine: vec4f) -> f32 {
    let all = exchange(id, max(max(mine.x, mine.y), max(mine.z, mine.w)));
    var most = all[0];
    for (var lane = 1u; lane < LANES; lane++) { most = max(most, all[lane]); }
    return most;
}
