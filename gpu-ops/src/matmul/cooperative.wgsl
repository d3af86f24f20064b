// `matmul` for factors of f16, on cooperative matrices. It follows matmul.wgsl, and cooperative.rs declares SIDE,
// THREADS, the matrix types `Left`, `Right` and `Sums`, and `stored_a` and `stored_b`.
//
// A workgroup computes 8 × 8 matrices of `c`, and each of its first eight subgroups 4 × 2 of them. A slab lies in
// workgroup memory as its factor does in its buffer, so either may run along the depth or along the edge.

const EDGE = 8 * SIDE;
const DEPTH = 32u;
// The vectors of a slab that one thread fetches.
const SHARE = EDGE * DEPTH / 4 / THREADS;
// Each row has 16 bytes of padding, which spreads the rows of a matrix over the banks.
const ROOM = EDGE * (DEPTH / 4 + 2);

var<workgroup> halves: array<array<vec4<f16>, ROOM>, 2>;
var<workgroup> finished: array<array<vec4<f32>, SIDE * SIDE / 4>, 8>;

// In vectors.
fn row_length(rows_run_deep: bool) -> u32 { return select(EDGE, DEPTH, rows_run_deep) / 4; }

// Where a thread's `i`th vector of a slab is in the buffer, and how many of its elements exist. `corner` and `end`
// are along the edge and then along the depth.
fn find(me: u32, i: u32, strides: vec2u, matrix: u32, corner: vec2u, end: vec2u, rows_run_deep: bool) -> vec2u {
    let own = me + i * THREADS;
    let first = select(corner.yx, corner, rows_run_deep) + vec2(own / row_length(rows_run_deep), own % row_length(rows_run_deep) * 4);
    let last = select(end.yx, end, rows_run_deep);
    return vec2(matrix * strides.x + first.x * strides.y + first.y, select(0, last.y - first.y, all(first < last)));
}

fn slot(me: u32, i: u32, rows_run_deep: bool) -> u32 {
    let own = me + i * THREADS;
    return own + own / row_length(rows_run_deep) * 2;
}

// Where a matrix starts in a slab.
fn origin(along: u32, deep: u32, rows_run_deep: bool) -> u32 {
    let at = select(vec2(deep, along), vec2(along, deep), rows_run_deep);
    return at.x * (row_length(rows_run_deep) + 2) + at.y / 4;
}

fn left_matrix(along: u32, deep: u32) -> Left {
    if A_TRANSPOSED { return coopLoad<Left>(&halves[0][origin(along, deep, false)], EDGE / 4 + 2); }
    return coopLoadT<Left>(&halves[0][origin(along, deep, true)], DEPTH / 4 + 2);
}

fn right_matrix(along: u32, deep: u32) -> Right {
    if B_TRANSPOSED { return coopLoad<Right>(&halves[1][origin(along, deep, true)], DEPTH / 4 + 2); }
    return coopLoadT<Right>(&halves[1][origin(along, deep, false)], EDGE / 4 + 2);
}

const LANES = vec4u(0, 1, 2, 3);

// The buffer's first element stands in for those that do not exist. Loads under a branch would run one at a time.
fn indices(found: vec2u) -> vec4u { return select(vec4u(), found.x + LANES, LANES < vec4(found.y)); }

fn cleared(four: vec4<f16>, found: vec2u) -> vec4<f16> { return select(vec4<f16>(), four, LANES < vec4(found.y)); }

fn fetch_slabs(me: u32, matrix: u32, corner: vec2u, depth: u32, end: u32) {
    for (var i = 0u; i < SHARE; i++) {
        let of_a = find(me, i, product.a, matrix, vec2(corner.y, depth), vec2(product.rows, end), !A_TRANSPOSED);
        let of_b = find(me, i, product.b, matrix, vec2(corner.x, depth), vec2(product.columns, end), B_TRANSPOSED);
        halves[0][slot(me, i, !A_TRANSPOSED)] = cleared(stored_a(indices(of_a)), of_a);
        halves[1][slot(me, i, B_TRANSPOSED)] = cleared(stored_b(indices(of_b)), of_b);
    }
}

fn add_products(rows: Left, near: Right, far: Right, near_sums: ptr<function, Sums>, far_sums: ptr<function, Sums>) {
    *near_sums = coopMultiplyAdd(rows, near, *near_sums);
    *far_sums = coopMultiplyAdd(rows, far, *far_sums);
}

// Every thread must come here, and the first eight subgroups bring a matrix each.
fn put_matrices(me: u32, subgroup: u32, matrix: u32, corner: vec2u, sums: Sums) {
    if subgroup < 8 { coopStoreT(sums, &finished[subgroup][0], SIDE / 4); }
    workgroupBarrier();
    for (var at = me; at < 2 * SIDE * SIDE; at += THREADS) {
        let owner = at / (SIDE * SIDE / 4);
        let own = at % (SIDE * SIDE / 4);
        let row = corner.y + owner / 4 * 4 * SIDE + own / (SIDE / 4);
        put(matrix, row, corner.x + owner % 4 * 2 * SIDE + own % (SIDE / 4) * 4, finished[owner][own]);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn matmul_cooperative(
    @builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32, @builtin(subgroup_id) subgroup: u32,
) {
    let corner = group.xy * EDGE;
    let matrix = group.z / product.parts;
    let part_depth = ((product.depth - 1) / (product.parts * DEPTH) + 1) * DEPTH;
    let first = group.z % product.parts * part_depth;
    let end = min(first + part_depth, product.depth);

    // A driver may keep an array of matrices in memory.
    var near0: Sums; var far0: Sums;
    var near1: Sums; var far1: Sums;
    var near2: Sums; var far2: Sums;
    var near3: Sums; var far3: Sums;
    for (var depth = first; depth < end; depth += DEPTH) {
        fetch_slabs(me, matrix, corner, depth, end);
        workgroupBarrier();
        for (var k = 0u; k < DEPTH; k += SIDE) {
            if subgroup >= 8 { break; }
            let near = right_matrix(subgroup % 4 * 2 * SIDE, k);
            let far = right_matrix(subgroup % 4 * 2 * SIDE + SIDE, k);
            let top = subgroup / 4 * 4 * SIDE;
            add_products(left_matrix(top, k), near, far, &near0, &far0);
            add_products(left_matrix(top + SIDE, k), near, far, &near1, &far1);
            add_products(left_matrix(top + 2 * SIDE, k), near, far, &near2, &far2);
            add_products(left_matrix(top + 3 * SIDE, k), near, far, &near3, &far3);
        }
        workgroupBarrier();
    }

    put_matrices(me, subgroup, group.z, corner + vec2(0, 0 * SIDE), near0);
    put_matrices(me, subgroup, group.z, corner + vec2(SIDE, 0 * SIDE), far0);
    put_matrices(me, subgroup, group.z, corner + vec2(0, 1 * SIDE), near1);
    put_matrices(me, subgroup, group.z, corner + vec2(SIDE, 1 * SIDE), far1);
    put_matrices(me, subgroup, group.z, corner + vec2(0, 2 * SIDE), near2);
    put_matrices(me, subgroup, group.z, corner + vec2(SIDE, 2 * SIDE), far2);
    put_matrices(me, subgroup, group.z, corner + vec2(0, 3 * SIDE), near3);
    put_matrices(me, subgroup, group.z, corner + vec2(SIDE, 3 * SIDE), far3);
}
