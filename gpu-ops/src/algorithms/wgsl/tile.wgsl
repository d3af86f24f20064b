// One workgroup's share of a scan. A tile is a run of `RUN` items for each thread. `RUN` is odd, so
// that threads which walk their runs together use different banks.
//
// Neighbouring threads load neighbouring items, and hand them over through `staged`. With one part the
// runs then stay there. Where a device has little workgroup memory, `PARTS` parts of the workgroup use it
// in turn and keep their runs in registers, so that more workgroups fit.

const TILE = THREADS * RUN;
const PART_THREADS = THREADS / PARTS;
const PART = PART_THREADS * RUN;

var<workgroup> staged: array<Wide, PART>;
var<private> held: array<Wide, RUN>;
var<workgroup> ticket: u32;

// Even no items have one, which writes the results that there are.
fn tiles() -> u32 { return max(divide_up(len, TILE), 1); }

// Where only the device knows the length, a few workgroups take tile after tile.
fn take_tile(planned: u32) -> u32 {
    if !BY_TICKET { return planned; }
    if me == 0 { ticket = atomicAdd(&states[0], 1u); }
    return workgroupUniformLoad(&ticket);
}

// Where this thread's load `k` is in `staged`, and among the items. Then where item `k` of its run is.
fn load_at(k: u32) -> u32 { return k * PART_THREADS + me % PART_THREADS; }
fn index_of_load(tile: u32, k: u32) -> u32 { return tile * TILE + me / PART_THREADS * PART + load_at(k); }
fn run_at(k: u32) -> u32 { return me % PART_THREADS * RUN + k; }

fn own(k: u32) -> Wide {
    if PARTS == 1 { return staged[run_at(k)]; }
    return held[k];
}

// All of a thread's loads are under way at once.
fn stage(tile: u32) {
    forget_indices();
    held = array<Wide, RUN>();
    if len > 0 {
        for (var k = 0u; k < RUN; k++) { held[k] = item(min(index_of_load(tile, k), len - 1)); }
    }
    if tile * TILE + TILE > len {
        for (var k = 0u; k < RUN; k++) { held[k] = select(neutral, held[k], index_of_load(tile, k) < len); }
    }
    for (var part = 0u; part < PARTS; part++) {
        if me / PART_THREADS == part {
            for (var k = 0u; k < RUN; k++) { staged[load_at(k)] = held[k]; }
        }
        workgroupBarrier();
        if PARTS == 1 { break; }
        if me / PART_THREADS == part {
            for (var k = 0u; k < RUN; k++) { held[k] = staged[run_at(k)]; }
        }
        workgroupBarrier();
    }
}

// A bit for each item of this thread's run that starts a segment.
fn find_heads(tile: u32) -> u32 {
    let first = tile * TILE + me * RUN;
    if !SEGMENTED || first >= len { return 0; }
    var current = segment_of(first);
    var heads = u32(current.first == first);
    while current.end < min(first + RUN, len) {
        heads |= 1u << (current.end - first);
        current = segment_after(current);
    }
    return heads;
}

// What comes before item `k` of a run in its own segment.
fn within_segment(before: Value, heads: u32, k: u32) -> Value {
    if SEGMENTED && ((heads >> k) & 1) == 1 { return identity(); }
    return before;
}

fn fold_staged(tile: u32, heads: u32) -> Prefix {
    var sum = identity();
    for (var k = 0u; k < RUN; k++) {
        sum = combine(within_segment(sum, heads, k), lift(own(k), tile * TILE + me * RUN + k));
    }
    return scan_group(Partial(sum, heads != 0));
}
