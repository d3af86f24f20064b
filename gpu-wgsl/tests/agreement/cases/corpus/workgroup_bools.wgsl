// Bools go in and out of workgroup memory alone, in vectors, and in whole arrays and structs.
struct Cell { a: bool, b: bool, count: u32, lanes: vec3<bool>, flags: array<bool, 5> }
struct Guarded { open: bool, hits: atomic<u32> }
@group(0) @binding(0) var<storage> data: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<vec4<u32>>;
var<workgroup> flags: array<bool, 64>;
var<workgroup> copy: array<bool, 64>;
var<workgroup> cells: array<Cell, 3>;
var<workgroup> guarded: Guarded;

fn bits(cell: Cell, at: u32) -> u32 {
    return u32(cell.a) + 2 * u32(cell.b) + 4 * u32(cell.lanes[at % 3]) + 8 * u32(cell.flags[at % 5]) + 16 * cell.count;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let x = data[id.x];
    let zero = bits(cells[local % 3], local) + u32(guarded.open);
    workgroupBarrier();
    flags[local] = x % 2 == 1;
    if local < 3 {
        cells[local] = Cell(x % 2 == 0, true, x % 100, vec3(true, false, x % 3 == 0), array(false, true, x % 5 < 2, true, true));
        cells[local].lanes.y = local == 1;
        cells[local].flags[local] |= x % 4 < 2;
    }
    if local == 9 { guarded.open = true; }
    let all_flags = workgroupUniformLoad(&flags);
    if local == 0 { copy = flags; }
    if workgroupUniformLoad(&guarded.open) {
        atomicAdd(&guarded.hits, 1);
        workgroupBarrier();
    }
    let all_cells = workgroupUniformLoad(&cells);
    out[id.x] = vec4(
        zero + atomicLoad(&guarded.hits),
        u32(all_flags[63 - local]) + 2 * u32(copy[local ^ 5]),
        bits(all_cells[local % 3], local / 3),
        bits(cells[local % 3], local / 3) + 4096 * u32(cells[1].lanes[local % 3]),
    );
}
