// Every atomic function, used so that the order of invocations cannot matter.
struct Totals {
    sum: atomic<u32>, difference: atomic<i32>, both: atomic<u32>, either: atomic<u32>, parity: atomic<i32>,
    least: atomic<i32>, most: atomic<i32>, least_unsigned: atomic<u32>, most_unsigned: atomic<u32>,
    own: array<atomic<u32>>,
}
@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> totals: Totals;
@group(0) @binding(2) var<storage, read_write> out: array<vec4<u32>>;
var<workgroup> bins: array<atomic<u32>, 8>;
var<workgroup> product: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let x = input[id.x];
    atomicAdd(&totals.sum, x);
    atomicSub(&totals.difference, i32(x));
    atomicAnd(&totals.both, x | 0x0F0F0F0F);
    atomicOr(&totals.either, x & 0x00FF00FF);
    atomicXor(&totals.parity, i32(x));
    atomicMin(&totals.least, i32(x) / 2);
    atomicMax(&totals.most, i32(x) / 2);
    atomicMin(&totals.least_unsigned, x | 4);
    atomicMax(&totals.most_unsigned, x);

    let own = &totals.own[id.x];
    let first = atomicLoad(own);
    atomicStore(own, x);
    let second = atomicExchange(own, x + 1) + atomicAdd(own, 2);
    let refused = atomicCompareExchangeWeak(own, x, 0);

    atomicAdd(&bins[x % 8], 1);
    // Multiplies by an odd number, holding the product less one so that it can start at zero.
    var old = atomicLoad(&product);
    loop {
        let attempt = atomicCompareExchangeWeak(&product, old, (old + 1) * (x | 1) - 1);
        if attempt.exchanged { break; }
        old = attempt.old_value;
    }
    workgroupBarrier();
    out[id.x] = vec4(first ^ second, refused.old_value + u32(refused.exchanged), atomicLoad(&bins[id.x % 8]), atomicLoad(&product));
}
