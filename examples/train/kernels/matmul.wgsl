// out = a × b, for each matrix of a stack. Nearly all of a large model's time is spent here.
//
// Every size counts blocks of 4 × 4 numbers. A workgroup computes a square tile of `out`, and walks
// the depth of the product in slabs. Half of its threads fetch a block of `a` for the next slab and
// half a block of `b`, while all of them multiply the current slab from workgroup memory.

override SIDE: u32;   // A workgroup has SIDE × SIDE threads,
override BLOCKS: u32; // and each computes BLOCKS × BLOCKS blocks: 1 or 2.
override A_TRANSPOSED: bool;
override B_TRANSPOSED: bool;

override TILE: u32 = SIDE * BLOCKS;
override SLAB: u32 = SIDE / BLOCKS / 2;
// The padding spreads the stores of neighbouring threads over the banks of workgroup memory.
override PITCH: u32 = 4 * TILE + 8 / SLAB;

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

fn fetch(from_b: bool, inside: bool, at: u32, row: u32) -> mat4x4f {
    if !inside { return mat4x4f(); }
    if from_b { return mat4x4f(b[at], b[at + row], b[at + 2 * row], b[at + 3 * row]); }
    return mat4x4f(a[at], a[at + row], a[at + 2 * row], a[at + 3 * row]);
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

@compute @workgroup_size(SIDE * SIDE)
fn matmul(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    let corner = group.xy * TILE;
    if product.out_is_causal != 0 && corner.x > corner.y { return; }
    let matrix = group.z / product.parts;
    let part = group.z % product.parts;
    let share = (product.depth + product.parts * SLAB - 1) / (product.parts * SLAB) * SLAB;
    var first = part * share;
    var end = min(first + share, product.depth);
    if product.a_is_causal != 0 {
        if A_TRANSPOSED { first = max(first, corner.y); } else { end = min(end, corner.y + TILE); }
    }

    // This thread's block of each slab. Neighbours take blocks that are neighbours in memory.
    let from_b = me >= TILE * SLAB;
    let rows_run_deep = select(!A_TRANSPOSED, B_TRANSPOSED, from_b);
    let along = select(me % TILE, me / SLAB % TILE, rows_run_deep);
    let deep = select(me / TILE % SLAB, me % SLAB, rows_run_deep);
    let edge = select(corner.y, corner.x, from_b) + along;
    let inside = edge < select(product.rows, product.columns, from_b);
    let row = select(product.a.row, product.b.row, from_b);
    let step = select(4 * row, 1u, rows_run_deep);
    let at = select(start(product.a, matrix), start(product.b, matrix), from_b)
        + edge * select(1u, 4 * row, rows_run_deep) + deep * step;
    let slot = (select(0u, SLAB, from_b) + deep) * PITCH + along;

    // Four threads in a row make a square, so that pairs of them read the same vectors.
    let x = me % 2 + me / 4 % (SIDE / 2) * 2;
    let y = me / 2 % 2 + me / (2 * SIDE) * 2;
    var top_left = mat4x4f();
    var top_right = mat4x4f();
    var bottom_left = mat4x4f();
    var bottom_right = mat4x4f();

    var next = fetch(from_b, inside && first + deep < end, at + first * step, row);
    for (var depth = first; depth < end; depth += SLAB) {
        if rows_run_deep { next = transpose(next); }
        slabs[slot] = next[0];
        slabs[slot + TILE] = next[1];
        slabs[slot + 2 * TILE] = next[2];
        slabs[slot + 3 * TILE] = next[3];
        workgroupBarrier();
        next = fetch(from_b, inside && depth + SLAB + deep < end, at + (depth + SLAB) * step, row);

        for (var k = 0u; k < 4 * SLAB; k++) {
            let in_a = k / 4 * PITCH + k % 4 * TILE;
            let in_b = in_a + SLAB * PITCH;
            let top = slabs[in_a + y];
            let left = slabs[in_b + x];
            top_left += outer(top, left);
            if BLOCKS == 2 {
                let bottom = slabs[in_a + y + SIDE];
                let right = slabs[in_b + x + SIDE];
                top_right += outer(top, right);
                bottom_left += outer(bottom, left);
                bottom_right += outer(bottom, right);
            }
        }
        workgroupBarrier();
    }

    let origin = start(product.out, matrix) + part * 4 * product.rows * product.columns;
    store(origin, corner.y + y, corner.x + x, top_left);
    if BLOCKS == 2 {
        store(origin, corner.y + y, corner.x + x + SIDE, top_right);
        store(origin, corner.y + y + SIDE, corner.x + x, bottom_left);
        store(origin, corner.y + y + SIDE, corner.x + x + SIDE, bottom_right);
    }
}
