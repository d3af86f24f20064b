// One iteration of conjugate gradients, on planes of N x N points of `Real`.
//
// A workgroup takes `RUN` points for each thread, all in one plane, and stores its share of a dot product.
// No share depends on how the planes are divided among the ranks.

const PLANE = N * N;

// The place in its plane of a thread's point `k`.
fn place(group: vec2u, me: u32, k: u32) -> u32 { return (group.x * RUN + k) * THREADS + me; }

// If the workgroups cover a plane exactly, the compiler drops these tests and shares neighbours' loads.
fn is_inside(place: u32) -> bool { return PLANE % (RUN * THREADS) == 0 || place < PLANE; }

// Once the residual is small enough the steps are zero, so a graph may run on past the end.
fn ratio(a: Real, b: Real, running: bool) -> Real { return select(0, a / select(1, b, running), running); }

// Each kernel takes those of these that it uses.
@group(0) @binding(0) var<uniform> backward: u32;
@group(0) @binding(1) var<uniform> goal: Real;
@group(0) @binding(2) var<storage> r_dot_r: Real;
@group(0) @binding(3) var<storage> p_dot_q: Real;
@group(0) @binding(4) var<storage> next_r_dot_r: Real;
@group(0) @binding(5) var<storage, read_write> x: array<Real>;
@group(0) @binding(6) var<storage, read_write> r: array<Real>;
@group(0) @binding(7) var<storage, read_write> p: array<Real>;
@group(0) @binding(8) var<storage, read_write> q: array<Real>;
@group(0) @binding(9) var<storage, read_write> shares: array<Real>;
@group(0) @binding(9) var<storage, read_write> iterations: u32;

struct Grid { @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) size: vec3u }

// The workgroup's part of a plane, and that plane. Each kernel goes through the planes the other way
// from the last, and so starts with what is still in the cache.
fn group_in(grid: Grid) -> vec2u { return select(grid.id.xy, grid.size.xy - 1 - grid.id.xy, backward != 0); }

// A thread stores none of its results until it has made all its loads, so that those overlap.
var<private> results: array<Real, RUN>;
var<workgroup> sums: array<Real, THREADS>;

fn store_share(group: vec2u, me: u32, mine: Real) {
    sums[me] = mine;
    workgroupBarrier();
    if me < 16 {
        var sum = mine;
        for (var row = 1u; row < THREADS / 16; row++) { sum += sums[16 * row + me]; }
        sums[me] = sum;
    }
    workgroupBarrier();
    if me == 0 {
        var sum = sums[0];
        for (var at = 1u; at < min(THREADS, 16); at++) { sum += sums[at]; }
        shares[group.y * SHARES_IN_PLANE + group.x] = sum;
    }
}

// q = A p, and p . q. Here `p` has one more plane on each side.
@compute @workgroup_size(THREADS)
fn apply_stencil(@builtin(local_invocation_index) me: u32, grid: Grid) {
    let group = group_in(grid);
    var sum: Real;
    for (var k = 0u; k < RUN; k++) {
        let at = select(0, place(group, me, k), is_inside(place(group, me, k)));
        let i = (group.y + 1) * PLANE + at;
        let along_x = select(0, p[i - 1], at % N > 0) + select(0, p[i + 1], at % N < N - 1);
        let along_y = select(0, p[i - N], at >= N) + select(0, p[i + N], at < PLANE - N);
        let product = 6 * p[i] - along_x - along_y - (p[i - PLANE] + p[i + PLANE]);
        results[k] = product;
        sum += select(0, p[i] * product, is_inside(place(group, me, k)));
    }
    for (var k = 0u; k < RUN; k++) {
        if is_inside(place(group, me, k)) { q[group.y * PLANE + place(group, me, k)] = results[k]; }
    }
    store_share(group, me, sum);
}

// r -= alpha q, and r . r.
@compute @workgroup_size(THREADS)
fn step_residual(@builtin(local_invocation_index) me: u32, grid: Grid) {
    let group = group_in(grid);
    let alpha = ratio(r_dot_r, p_dot_q, r_dot_r > goal);
    var sum: Real;
    for (var k = 0u; k < RUN; k++) {
        let i = group.y * PLANE + place(group, me, k);
        if is_inside(place(group, me, k)) { results[k] = r[i] - alpha * q[i]; }
    }
    for (var k = 0u; k < RUN; k++) {
        if is_inside(place(group, me, k)) { r[group.y * PLANE + place(group, me, k)] = results[k]; }
        sum += results[k] * results[k];
    }
    store_share(group, me, sum);
}

// x += alpha p, and p = r + beta p.
@compute @workgroup_size(THREADS)
fn step_solution(@builtin(local_invocation_index) me: u32, grid: Grid) {
    let group = group_in(grid);
    let running = r_dot_r > goal;
    let alpha = ratio(r_dot_r, p_dot_q, running);
    let beta = ratio(next_r_dot_r, r_dot_r, running);
    var solutions: array<Real, RUN>;
    for (var k = 0u; k < RUN; k++) {
        let i = group.y * PLANE + place(group, me, k);
        if is_inside(place(group, me, k)) {
            solutions[k] = x[i] + alpha * p[i];
            results[k] = r[i] + beta * p[i];
        }
    }
    for (var k = 0u; k < RUN; k++) {
        let i = group.y * PLANE + place(group, me, k);
        if is_inside(place(group, me, k)) {
            x[i] = solutions[k];
            p[i] = results[k];
        }
    }
    if all(group == vec2()) && me == 0 { iterations += u32(running); }
}
