// Subgroup operations see exactly the invocations that reach them, also in a last, partial subgroup.
enable subgroups;
@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<array<u32, 8>>;

fn odd_total(x: u32) -> u32 {
    if x % 2 == 0 { return 0; }
    return subgroupAdd(x);
}

@compute @workgroup_size(44)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let x = input[id.x] + id.x;
    let row = &out[id.x];
    row[0] = subgroupBallot(true).x;
    if x % 3 == 0 { row[1] = subgroupExclusiveAdd(x); } else { row[1] = subgroupBroadcastFirst(x); }
    row[2] = odd_total(x) + subgroupAdd(1u);
    for (var i = 0u; i < x % 5; i++) {
        if (x >> i) % 4 == 1 { continue; }
        if (x >> i) % 7 == 2 { break; }
        row[3] = row[3] * 3 + subgroupBallot(true).x;
    }
    row[4] = subgroupAdd(1u);
    switch x % 4 {
        case 0u: { row[5] = subgroupMax(x); }
        case 1u: { if x % 8 == 1 { break; } row[5] = subgroupInclusiveAdd(x); }
        default: {}
    }
    if x % 2 == 0 {
        var i = 0u;
        loop { row[7] += i; continuing { i++; break if i > x % 4; } }
    }
    if x % 5 == 0 { return; }
    row[6] = subgroupXor(x);
}
