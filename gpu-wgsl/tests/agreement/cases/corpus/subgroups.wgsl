// Every subgroup operation, with all invocations active.
enable f16, subgroups;
@group(0) @binding(0) var<storage> input: array<vec2<u32>>;
@group(0) @binding(1) var<storage> floats: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<array<vec4<u32>, 10>>;
var<workgroup> mailbox: array<u32, 64>;

@compute @workgroup_size(64)
fn main(
    @builtin(global_invocation_id) id: vec3<u32>,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) count: u32,
) {
    let v = input[id.x];
    let x = v.x;
    let f = floats[id.x];
    let row = &out[id.x];
    row[0] = vec4(size, lane, subgroup, count);
    row[1] = subgroupBallot(x % 2 == 0);
    row[2] = vec4(subgroupAdd(v), subgroupMul(x | 1), u32(subgroupAll(x != 31)) + 2 * u32(subgroupAny(x == 64)));
    row[3] = vec4(subgroupMin(x), subgroupMax(x), u32(subgroupMin(i32(x))), u32(subgroupMax(i32(x))));
    row[4] = vec4(subgroupAnd(x | 0xFF00), subgroupOr(x & 0xF0F0), subgroupXor(v));
    row[5] = vec4(subgroupInclusiveAdd(x), subgroupExclusiveAdd(x), subgroupExclusiveMul(v | vec2(1u)));
    row[6] = vec4(subgroupBroadcastFirst(x), subgroupBroadcast(x, 3u), subgroupShuffle(x, v.y % size), subgroupShuffleXor(x, 5u));
    let down = subgroupShuffleDown(x, 2u);
    let up = subgroupShuffleUp(x, 1u);
    row[7] = vec4(select(0u, down, lane + 2 < size), select(0u, up, lane > 0), subgroupInclusiveMul(x | 1), quadBroadcast(x, 2u));
    let sums = vec3(subgroupAdd(f), subgroupExclusiveAdd(f), f32(subgroupMax(f16(f)) + subgroupShuffleXor(f16(f), 1u)));
    row[8] = vec4(vec3<u32>(sums * 16 + 4096), u32(subgroupAdd(u64(x) << 8) >> 20));
    mailbox[id.x % 64] = x;
    subgroupBarrier();
    row[9] = vec4(quadSwapX(x), quadSwapY(x), quadSwapDiagonal(x), mailbox[(id.x % 64) ^ 1]);
}
