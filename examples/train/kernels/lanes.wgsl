// Reductions along a row.
//
// A workgroup is LANES × ROWS threads: `id.y` is the row, and `id.x` the lane, which takes every
// LANES-th vector of it. Subgroup operations would be shorter, but their size is not portable.

// A power of two.
override LANES: u32;
override ROWS: u32 = max(256 / LANES, 1);

var<workgroup> shares: array<vec2f, LANES * ROWS>;

// The sum over the lanes, or their largest.
fn across(id: vec3u, mine: vec2f, largest: bool) -> vec2f {
    let first = id.y % ROWS * LANES;
    let me = first + id.x;
    shares[me] = mine;
    workgroupBarrier();
    for (var step = LANES / 2; step > 0; step /= 2) {
        if id.x < step {
            shares[me] = select(shares[me] + shares[me + step], max(shares[me], shares[me + step]), largest);
        }
        workgroupBarrier();
    }
    let whole = shares[first];
    workgroupBarrier();
    return whole;
}

fn sum(v: vec4f) -> f32 { return v.x + v.y + v.z + v.w; }

fn row_sums(id: vec3u, a: vec4f, b: vec4f) -> vec2f { return across(id, vec2(sum(a), sum(b)), false); }
