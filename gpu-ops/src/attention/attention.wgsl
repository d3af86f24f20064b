// Attention with no subgroups or tensor cores, for any size of head. wgsl.rs declares the tensors.
//
// A workgroup owns 32 tokens of one head and 64 elements of their results, and streams the other
// side's tokens past them, 32 at a time. Its threads are 8 × 8. Thread (x, y) has the scores of the
// own tokens y + 8i with the other tokens x + 8j, as element [i][j] of a matrix.
//
// `rows` has a number for each query: the forward pass puts the log sums there, and the pass of the
// queries the mean gradient of each one's weights, which the pass of the keys needs.

// `Problem` in problem.rs.
struct Problem {
    strides: array<vec4u, 8>,
    batch: u32,
    queries: u32,
    keys: u32,
    heads: u32,
    group: u32,
    size: u32,
    causal: u32,
    scale: f32,
}

@group(0) @binding(0) var<uniform> problem: Problem;

// The fields of these names. If it branched on uniforms, lavapipe would compile it anew at each launch.
override SIZE: u32;
override CAUSAL: bool;

const Q = 0u;
const K = 1u;
const V = 2u;
const OUT = 3u;
const D_OUT = 4u;
const DQ = 5u;
const DK = 6u;
const DV = 7u;

// Infinities are not portable.
const NEVER = -3e38;
const EIGHTS = vec4(0u, 8, 16, 24);

// Three tiles of 32 rows and 8 vectors. The padding spreads the rows over the banks.
const PITCH = 9u;
var<workgroup> tiles: array<vec4f, 3 * 32 * PITCH>;
var<workgroup> shares: array<array<vec4f, 8>, 8>;

// A thread's results: for each own token, the vectors x and x + 8 of the workgroup's 16.
alias Sums = array<mat4x4f, 2>;

// Four threads in a row make a square, so that pairs of them read the same vectors.
fn thread(index: u32) -> vec2u { return vec2(index / 4 * 2 + index % 2, index / 16 * 2 + index / 2 % 2) % 8; }

// One head of one sequence of a tensor.
struct Head { tensor: u32, start: u32, pitch: u32, tokens: u32 }

fn head_of(tensor: u32, sequence: u32, head: u32, tokens: u32) -> Head {
    let strides = problem.strides[tensor];
    return Head(tensor, strides.x + sequence * strides.y + head * strides.w, strides.z, tokens);
}

fn fetch(head: Head, token: u32, column: u32) -> vec4f {
    if token >= head.tokens || column >= SIZE { return vec4f(); }
    let at = head.start + token * head.pitch + column;
    let left = SIZE - column;
    switch head.tensor {
        case Q: { return load_q(at, left); }
        case K: { return load_k(at, left); }
        case V: { return load_v(at, left); }
        case OUT: { return load_out(at, left); }
        default: { return load_d_out(at, left); }
    }
}

fn put(me: vec2u, head: Head, first: u32, column: u32, sums: Sums, factors: vec4f) {
    for (var half = 0u; half < 2; half++) {
        for (var i = 0u; i < 4; i++) {
            let token = first + me.y + 8 * i;
            let at = column + 32 * half + 4 * me.x;
            if token < head.tokens && at < SIZE {
                store_result(head.start + token * head.pitch + at, SIZE - at, sums[half][i] * factors[i]);
            }
        }
    }
}

// A thread's part of a tile. A caller fetches all that it needs before it shares any, so that the
// loads overlap.
fn fetch_part(me: vec2u, head: Head, first: u32, column: u32) -> mat4x4f {
    var part = mat4x4f();
    for (var i = 0u; i < 4; i++) { part[i] = fetch(head, first + me.y + 8 * i, column + 4 * me.x); }
    return part;
}

fn share(me: vec2u, tile: u32, part: mat4x4f) {
    for (var i = 0u; i < 4; i++) { tiles[(32 * tile + me.y + 8 * i) * PITCH + me.x] = part[i]; }
}

// One vector of each of the rows `row + 8i`.
fn block(tile: u32, row: u32, vector: u32) -> mat4x4f {
    let at = (32 * tile + row) * PITCH + vector;
    return mat4x4f(tiles[at], tiles[at + 8 * PITCH], tiles[at + 16 * PITCH], tiles[at + 24 * PITCH]);
}

// `sums + a * b`, in an order that needs only fused multiply-adds.
fn add_product(sums: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
    var result = sums;
    for (var i = 0u; i < 4; i++) { result[i] = sums[i] + a[0] * b[i].x + a[1] * b[i].y + a[2] * b[i].z + a[3] * b[i].w; }
    return result;
}

// The dot products of the tokens of `own` from `first` on with those of `other` from `next` on.
fn scores(me: vec2u, own: Head, first: u32, other: Head, next: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var column = 0u; column < SIZE; column += 32) {
        let parts = array(fetch_part(me, own, first, column), fetch_part(me, other, next, column));
        share(me, 0, parts[0]);
        share(me, 1, parts[1]);
        workgroupBarrier();
        for (var vector = 0u; vector < min(8, (SIZE - column + 3) / 4); vector++) {
            sums = add_product(sums, transpose(block(1, me.x, vector)), block(0, me.y, vector));
        }
        workgroupBarrier();
    }
    return sums;
}

// Adds the tokens of `other` from `next` on, by their weights.
fn gather(me: vec2u, sums: ptr<function, Sums>, weights: mat4x4f, other: Head, next: u32, column: u32) {
    let both = column + 32 < SIZE;
    let parts = array(fetch_part(me, other, next, column), fetch_part(me, other, next, column + 32));
    share(me, 0, parts[0]);
    share(me, 1, parts[1]);
    share(me, 2, weights);
    workgroupBarrier();
    for (var x = 0u; x < min(8, other.tokens - next); x++) {
        let theirs = block(2, me.y, x);
        (*sums)[0] = add_product((*sums)[0], block(0, x, me.x), theirs);
        if both { (*sums)[1] = add_product((*sums)[1], block(1, x, me.x), theirs); }
    }
    workgroupBarrier();
}

// What each of the threads that share these own tokens has.
fn exchange(me: vec2u, mine: vec4f) -> array<vec4f, 8> {
    shares[me.y][me.x] = mine;
    workgroupBarrier();
    let theirs = shares[me.y];
    workgroupBarrier();
    return theirs;
}

fn row_sums(me: vec2u, mine: vec4f) -> vec4f {
    let theirs = exchange(me, mine);
    var sums = vec4f();
    for (var x = 0u; x < 8; x++) { sums += theirs[x]; }
    return sums;
}

// How many keys each query sees.
fn seen(queries: vec4u) -> vec4u {
    let later = select(vec4u(), problem.queries - min(queries + 1, vec4(problem.queries)), CAUSAL);
    return problem.keys - min(later, vec4(problem.keys));
}

// The place of a query in `rows` and `log_sums`. One past the end stands for the last.
fn row(head: u32, query: u32) -> u32 { return head * problem.queries + min(query, problem.queries - 1); }

// The weights that the forward pass gave these scores.
fn weigh(products: vec4f, log_sum: vec4f, visible: vec4<bool>) -> vec4f {
    return select(vec4f(), exp(min(products * problem.scale - log_sum, vec4f())), visible);
}

@compute @workgroup_size(64)
fn attention(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let me = thread(index);
    let sequence = group.y / problem.heads;
    let head = group.y % problem.heads;
    let queries = head_of(Q, sequence, head, problem.queries);
    let keys = head_of(K, sequence, head / problem.group, problem.keys);
    let values = head_of(V, sequence, head / problem.group, problem.keys);
    let first = 32 * group.x;
    let limits = seen(first + me.y + EIGHTS);

    var sums = Sums();
    // For each own token: the largest score so far, and this thread's part of the weights' sum.
    var top = vec4(NEVER);
    var total = vec4f();
    for (var next = 0u; next < seen(vec4(first + 31)).x; next += 32) {
        var weights = scores(me, queries, first, keys, next);
        var most = top;
        for (var i = 0u; i < 4; i++) {
            let s = select(vec4(NEVER), weights[i] * problem.scale, next + me.x + EIGHTS < vec4(limits[i]));
            most[i] = max(most[i], max(max(s.x, s.y), max(s.z, s.w)));
        }
        let theirs = exchange(me, most);
        for (var x = 0u; x < 8; x++) { most = max(most, theirs[x]); }
        let shrink = exp(top - most);
        top = most;
        for (var i = 0u; i < 4; i++) {
            weights[i] = weigh(weights[i], vec4(top[i]), next + me.x + EIGHTS < vec4(limits[i]));
            total[i] = total[i] * shrink[i] + dot(weights[i], vec4(1.0));
            sums[0][i] *= shrink[i];
            sums[1][i] *= shrink[i];
        }
        gather(me, &sums, weights, values, next, 64 * group.z);
    }

    total = select(row_sums(me, total), vec4(1.0), limits == vec4u());
    put(me, head_of(OUT, sequence, head, problem.queries), first, 64 * group.z, sums, 1 / total);
    if group.z > 0 || me.x > 0 || arrayLength(&rows) == 0 { return; }
    for (var i = 0u; i < 4; i++) {
        let query = first + me.y + 8 * i;
        if query < problem.queries { rows[row(group.y, query)] = top[i] + log(total[i]); }
    }
}

@compute @workgroup_size(64)
fn attention_dq(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let me = thread(index);
    let sequence = group.y / problem.heads;
    let head = group.y % problem.heads;
    let queries = head_of(Q, sequence, head, problem.queries);
    let results = head_of(OUT, sequence, head, problem.queries);
    let gradients = head_of(D_OUT, sequence, head, problem.queries);
    let keys = head_of(K, sequence, head / problem.group, problem.keys);
    let values = head_of(V, sequence, head / problem.group, problem.keys);
    let first = 32 * group.x;
    let mine = first + me.y + EIGHTS;
    let limits = seen(mine);

    var means = vec4f();
    var log_sum = vec4f();
    for (var i = 0u; i < 4; i++) {
        log_sum[i] = log_sums[row(group.y, mine[i])];
        for (var column = 4 * me.x; column < SIZE; column += 32) {
            means[i] += dot(fetch(results, mine[i], column), fetch(gradients, mine[i], column));
        }
    }
    means = row_sums(me, means);
    for (var i = 0u; i < 4; i++) {
        if group.z == 0 && me.x == 0 && mine[i] < problem.queries { rows[row(group.y, mine[i])] = means[i]; }
    }

    var sums = Sums();
    for (var next = 0u; next < seen(vec4(first + 31)).x; next += 32) {
        var d = scores(me, queries, first, keys, next);
        let d_weights = scores(me, gradients, first, values, next);
        for (var i = 0u; i < 4; i++) {
            d[i] = weigh(d[i], vec4(log_sum[i]), next + me.x + EIGHTS < vec4(limits[i])) * (d_weights[i] - means[i]);
        }
        gather(me, &sums, d, keys, next, 64 * group.z);
    }
    put(me, head_of(DQ, sequence, head, problem.queries), first, 64 * group.z, sums, vec4(problem.scale));
}

// The gradient of the keys or of the values. Queries past the last are zeros, which add nothing.
fn backward_of_keys(group: vec3u, me: vec2u, wanted: u32) {
    let key_heads = problem.heads / problem.group;
    let sequence = group.y / key_heads;
    let keys = head_of(K, sequence, group.y % key_heads, problem.keys);
    let values = head_of(V, sequence, group.y % key_heads, problem.keys);
    let first = 32 * group.x;
    let first_to_see = select(0, problem.queries - min(problem.keys - first, problem.queries), CAUSAL);

    var sums = Sums();
    for (var head = group.y * problem.group; head < (group.y + 1) * problem.group; head++) {
        let queries = head_of(Q, sequence, head % problem.heads, problem.queries);
        let gradients = head_of(D_OUT, sequence, head % problem.heads, problem.queries);
        for (var next = first_to_see; next < problem.queries; next += 32) {
            let theirs = next + me.x + EIGHTS;
            var log_sum = vec4f();
            var means = vec4f();
            for (var j = 0u; j < 4; j++) {
                log_sum[j] = log_sums[row(head, theirs[j])];
                if wanted == DK { means[j] = rows[row(head, theirs[j])]; }
            }
            var d = scores(me, keys, first, queries, next);
            for (var i = 0u; i < 4; i++) { d[i] = weigh(d[i], log_sum, vec4(first + me.y + 8 * i) < seen(theirs)); }
            if wanted == DK {
                let d_weights = scores(me, values, first, gradients, next);
                for (var i = 0u; i < 4; i++) { d[i] *= d_weights[i] - means; }
                gather(me, &sums, d, queries, next, 64 * group.z);
            } else {
                gather(me, &sums, d, gradients, next, 64 * group.z);
            }
        }
    }
    let factor = select(1, problem.scale, wanted == DK);
    put(me, head_of(wanted, sequence, group.y % key_heads, problem.keys), first, 64 * group.z, sums, vec4(factor));
}

@compute @workgroup_size(64)
fn attention_dk(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    backward_of_keys(group, thread(index), DK);
}

@compute @workgroup_size(64)
fn attention_dv(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    backward_of_keys(group, thread(index), DV);
}
