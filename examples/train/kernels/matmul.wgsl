// out = a × b, for each matrix of a stack. Nearly all of a large model's time is spent here.
//
// Every size counts blocks of 4 × 4 numbers. A workgroup computes a square tile of `out`, and walks
// the depth of the product in slabs. While the threads multiply one slab from workgroup memory,
// each fetches a block of `a` and a block of `b` for the next.

// The blocks that one thread computes, side by side: 1 or 2.
override BLOCKS: u32;
override A_TRANSPOSED: bool;
override B_TRANSPOSED: bool;

const SLAB = 8u;
override TILE: u32 = 8 * BLOCKS;
// The padding spreads the stores of neighbouring threads over the banks of workgroup memory.
override PITCH: u32 = 4 * TILE + 1;

// Where a stack's rows lie in a buffer, in vectors.
struct Strides { start: u32, row: u32, head: u32, sequence: u32 }

struct Product {
    a: Strides,
    b: Strides,
    out: Strides,
    rows: u32,
    columns: u32,
    depth: u32,
    heads: u32,
    // The depth is cut into this many parts. Their results lie one after the other in `out`.
    parts: u32,
    // Whether to add to `out`.
    add: u32,
    // Whether the upper triangle of `a` as it is stored is zero, and that of `out` is not needed.
    a_is_causal: u32,
    out_is_causal: u32,
}

@group(0) @binding(0) var<uniform> product: Product;
@group(0) @binding(1) var<storage> a: array<vec4f>;
@group(0) @binding(2) var<storage> b: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<vec4f>;

// The slab of `a` and then that of `b`. In both, a vector runs along the tile's edge.
var<workgroup> slabs: array<vec4f, 2 * SLAB * PITCH>;

fn start(strides: Strides, matrix: u32) -> u32 {
    return strides.start + matrix % product.heads * strides.head + matrix / product.heads * strides.sequence;
}

// A thread's block of one factor's slabs.
struct Duty {
    along: u32,
    deep: u32,
    inside: bool,
    // Its place in the buffer at depth 0, and what each further block of depth adds.
    at: u32,
    step: u32,
}

// Neighbouring threads take blocks that are neighbours in memory.
fn duty(me: u32, strides: Strides, matrix: u32, corner: u32, edge: u32, rows_run_deep: bool) -> Duty {
    let along = select(me % TILE, me / SLAB, rows_run_deep);
    let deep = select(me / TILE, me % SLAB, rows_run_deep);
    let steps = select(vec2(1, 4 * strides.row), vec2(4 * strides.row, 1), rows_run_deep);
    let at = start(strides, matrix) + (corner + along) * steps.x + deep * steps.y;
    return Duty(along, deep, corner + along < edge, at, steps.y);
}

fn fetch_a(duty: Duty, depth: u32, end: u32) -> mat4x4f {
    if !duty.inside || depth + duty.deep >= end { return mat4x4f(); }
    let at = duty.at + depth * duty.step;
    return mat4x4f(a[at], a[at + product.a.row], a[at + 2 * product.a.row], a[at + 3 * product.a.row]);
}

fn fetch_b(duty: Duty, depth: u32, end: u32) -> mat4x4f {
    if !duty.inside || depth + duty.deep >= end { return mat4x4f(); }
    let at = duty.at + depth * duty.step;
    return mat4x4f(b[at], b[at + product.b.row], b[at + 2 * product.b.row], b[at + 3 * product.b.row]);
}

fn share(slab: u32, duty: Duty, fetched: mat4x4f, rows_run_deep: bool) {
    var block = fetched;
    if rows_run_deep { block = transpose(block); }
    let at = (slab * SLAB + duty.deep) * PITCH + duty.along;
    slabs[at] = block[0];
    slabs[at + TILE] = block[1];
    slabs[at + 2 * TILE] = block[2];
    slabs[at + 3 * TILE] = block[3];
}

fn outer(x: vec4f, y: vec4f) -> mat4x4f {
    return mat4x4f(x.x * y, x.y * y, x.z * y, x.w * y);
}

fn store(first: u32, row: u32, column: u32, sums: mat4x4f) {
    if row >= product.rows || column >= product.columns { return; }
    let step = product.out.row;
    let at = first + 4 * row * step + column;
    var block = sums;
    if product.add != 0 { block += mat4x4f(out[at], out[at + step], out[at + 2 * step], out[at + 3 * step]); }
    out[at] = block[0];
    out[at + step] = block[1];
    out[at + 2 * step] = block[2];
    out[at + 3 * step] = block[3];
}

@compute @workgroup_size(TILE * 8)
fn matmul(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    let corner = group.xy * TILE;
    if product.out_is_causal != 0 && corner.x > corner.y { return; }
    let matrix = group.z / product.parts;
    let part = group.z % product.parts;
    let part_depth = (product.depth + product.parts * SLAB - 1) / (product.parts * SLAB) * SLAB;
    var first = part * part_depth;
    var end = min(first + part_depth, product.depth);
    if product.a_is_causal != 0 {
        if A_TRANSPOSED { first = max(first, corner.y); } else { end = min(end, corner.y + TILE); }
    }

    let of_a = duty(me, product.a, matrix, corner.y, product.rows, !A_TRANSPOSED);
    let of_b = duty(me, product.b, matrix, corner.x, product.columns, B_TRANSPOSED);
    // Four threads in a row make a square, so that pairs of them read the same vectors.
    let x = (me / 4 * 2 + me % 2) % 8;
    let y = (me / 16 * 2 + me / 2 % 2) % TILE;
    var left = mat4x4f();
    var right = mat4x4f();

    var next_a = fetch_a(of_a, first, end);
    var next_b = fetch_b(of_b, first, end);
    for (var depth = first; depth < end; depth += SLAB) {
        share(0, of_a, next_a, !A_TRANSPOSED);
        share(1, of_b, next_b, B_TRANSPOSED);
        next_a = fetch_a(of_a, depth + SLAB, end);
        next_b = fetch_b(of_b, depth + SLAB, end);
        workgroupBarrier();
        for (var k = 0u; k < 4 * SLAB; k++) {
            let line = k / 4 * PITCH + k % 4 * TILE;
            let from_a = slabs[line + y];
            left += outer(from_a, slabs[SLAB * PITCH + line + x]);
            if BLOCKS == 2 { right += outer(from_a, slabs[SLAB * PITCH + line + x + 8]); }
        }
        workgroupBarrier();
    }

    let origin = start(product.out, matrix) + part * 4 * product.rows * product.columns;
    store(origin, corner.y + y, corner.x + x, left);
    if BLOCKS == 2 { store(origin, corner.y + y, corner.x + x + 8, right); }
}
