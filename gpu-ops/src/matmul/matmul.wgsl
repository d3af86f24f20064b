// c = alpha × a × b + beta × c + bias, for each matrix of a batch. wgsl.rs declares the four tensors.
//
// A workgroup computes a square tile of `c` in blocks of 4 × 4, and walks the depth of the product in
// slabs. While the threads multiply one slab from workgroup memory, each fetches a block of `a` and a
// block of `b` for the next.

// The blocks that one thread computes, side by side: 1 or 2.
override BLOCKS: u32;
override A_TRANSPOSED: bool;
override B_TRANSPOSED: bool;
// Whether all three sizes are multiples of 4.
override WHOLE_BLOCKS: bool;
override GELU: bool;

// In blocks.
const SLAB = 8u;
override TILE: u32 = 8 * BLOCKS;
// The padding spreads the stores of neighbouring threads over the banks of workgroup memory.
override PITCH: u32 = 4 * TILE + 1;

alias Block = mat4x4<Sum>;

struct Product {
    rows: u32,
    columns: u32,
    depth: u32,
    // `matmul` cuts the depth into this many parts, whose results are matrices of their own.
    parts: u32,
    // From one matrix to the next, and from one stored row to the next.
    a: vec2u,
    b: vec2u,
    c: vec2u,
    // Whether the bias has an element for each row, and whether for each column.
    bias: vec2u,
}

@group(0) @binding(0) var<uniform> product: Product;
@group(0) @binding(1) var<uniform> alpha_beta: vec2<Sum>;

// The slab of `a` and then that of `b`. In both, a vector runs along the tile's edge.
var<workgroup> slabs: array<vec4<Sum>, 2 * SLAB * PITCH>;

// A thread's block of one factor's slabs.
struct Duty {
    // Its place in the slab.
    along: u32,
    deep: u32,
    // What is left of the factor's edge from the block on.
    edge: u32,
    // Its place in the buffer at depth 0, and what each further element of depth adds.
    at: u32,
    step: u32,
}

// Neighbouring threads take blocks that are neighbours in memory.
fn duty(me: u32, strides: vec2u, matrix: u32, corner: u32, edge: u32, rows_run_deep: bool) -> Duty {
    let along = select(me % TILE, me / SLAB, rows_run_deep);
    let deep = select(me / TILE, me % SLAB, rows_run_deep);
    let steps = select(vec2(1, strides.y), vec2(strides.y, 1), rows_run_deep);
    let first = corner + 4 * along;
    let at = matrix * strides.x + first * steps.x + 4 * deep * steps.y;
    return Duty(along, deep, edge - min(first, edge), at, steps.y);
}

// The stored rows and columns that are left from a block on.
fn extent(duty: Duty, depth: u32, end: u32, rows_run_deep: bool) -> vec2u {
    let both = vec2(end - min(depth + 4 * duty.deep, end), duty.edge);
    return select(both, both.yx, rows_run_deep);
}

fn count(row: u32, left: vec2u) -> u32 { return select(0, left.y, WHOLE_BLOCKS || row < left.x); }

fn fetch_a(duty: Duty, depth: u32, end: u32) -> Block {
    let left = extent(duty, depth, end, !A_TRANSPOSED);
    var block = Block();
    if left.x == 0 || left.y == 0 { return block; }
    for (var i = 0u; i < 4; i++) { block[i] = load_a(duty.at + depth * duty.step + i * product.a.y, count(i, left)); }
    return block;
}

fn fetch_b(duty: Duty, depth: u32, end: u32) -> Block {
    let left = extent(duty, depth, end, B_TRANSPOSED);
    var block = Block();
    if left.x == 0 || left.y == 0 { return block; }
    for (var i = 0u; i < 4; i++) { block[i] = load_b(duty.at + depth * duty.step + i * product.b.y, count(i, left)); }
    return block;
}

fn share(slab: u32, duty: Duty, fetched: Block, rows_run_deep: bool) {
    var block = fetched;
    if rows_run_deep { block = transpose(block); }
    let at = (slab * SLAB + duty.deep) * PITCH + duty.along;
    for (var i = 0u; i < 4; i++) { slabs[at + i * TILE] = block[i]; }
}

fn outer(x: vec4<Sum>, y: vec4<Sum>) -> Block {
    return Block(x.x * y, x.y * y, x.z * y, x.w * y);
}

// Finishes up to four elements of `c`.
fn put(matrix: u32, row: u32, column: u32, sums: vec4<Sum>) {
    if row >= product.rows || column >= product.columns { return; }
    let at = matrix * product.c.x + row * product.c.y + column;
    let left = product.columns - column;
    var result = alpha_beta.x * sums;
    if alpha_beta.y != 0 { result += alpha_beta.y * load_c(at, left); }
    if product.bias.x != 0 { result += load_bias(row, 1).x; }
    if product.bias.y != 0 { result += load_bias(column, left); }
    if GELU {
        // Past 12 the gate is open or shut to the last bit, and the cube could overflow.
        let x = clamp(result, vec4(-12), vec4(12));
        let fade = exp(-1.5957691216057308 * abs(x + 0.044715 * x * x * x));
        result = select(result, x * fade, result < vec4(0)) / (1 + fade);
    }
    store_c(at, left, result);
}

// NVIDIA's Vulkan would not unroll so large a loop, and would keep the sums in memory for its sake.
fn put_block(matrix: u32, row: u32, column: u32, sums: Block) {
    put(matrix, row, column, sums[0]);
    put(matrix, row + 1, column, sums[1]);
    put(matrix, row + 2, column, sums[2]);
    put(matrix, row + 3, column, sums[3]);
}

@compute @workgroup_size(TILE * 8)
fn matmul(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    let corner = group.xy * 4 * TILE;
    let matrix = group.z / product.parts;
    let part_depth = ((product.depth - 1) / (product.parts * 4 * SLAB) + 1) * 4 * SLAB;
    let first = group.z % product.parts * part_depth;
    let end = min(first + part_depth, product.depth);

    let of_a = duty(me, product.a, matrix, corner.y, product.rows, !A_TRANSPOSED);
    let of_b = duty(me, product.b, matrix, corner.x, product.columns, B_TRANSPOSED);
    // Four threads in a row make a square, so that pairs of them read the same vectors.
    let x = (me / 4 * 2 + me % 2) % 8;
    let y = (me / 16 * 2 + me / 2 % 2) % TILE;
    var near = Block();
    var far = Block();

    var next_a = fetch_a(of_a, first, end);
    var next_b = fetch_b(of_b, first, end);
    for (var depth = first; depth < end; depth += 4 * SLAB) {
        share(0, of_a, next_a, !A_TRANSPOSED);
        share(1, of_b, next_b, B_TRANSPOSED);
        next_a = fetch_a(of_a, depth + 4 * SLAB, end);
        next_b = fetch_b(of_b, depth + 4 * SLAB, end);
        workgroupBarrier();
        for (var deep = 0u; deep < SLAB; deep++) {
            for (var k = 0u; k < 4; k++) {
                let line = deep * PITCH + k * TILE;
                let from_a = slabs[line + y];
                near += outer(from_a, slabs[SLAB * PITCH + line + x]);
                if BLOCKS == 2 { far += outer(from_a, slabs[SLAB * PITCH + line + x + 8]); }
            }
        }
        workgroupBarrier();
    }

    put_block(group.z, corner.y + 4 * y, corner.x + 4 * x, near);
    if BLOCKS == 2 { put_block(group.z, corner.y + 4 * y, corner.x + 4 * x + 32, far); }
}

// Finishes `c` from the parts that `matmul` has left in `a`. With no parts, the product is zero.
@compute @workgroup_size(16, 8)
fn matmul_finish(@builtin(global_invocation_id) id: vec3u) {
    let column = 4 * id.x;
    if id.y >= product.rows || column >= product.columns { return; }
    var sums = vec4<Sum>();
    for (var part = id.z * product.parts; part < (id.z + 1) * product.parts; part++) {
        sums += load_a(part * product.a.x + id.y * product.a.y + column, product.columns - column);
    }
    put(id.z, id.y, column, sums);
}
