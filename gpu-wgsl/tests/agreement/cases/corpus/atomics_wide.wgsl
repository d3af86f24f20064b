// 64-bit and floating-point atomics. The floats are sixteenths, so their sums are exact.
struct Totals { sum: atomic<u64>, mask: atomic<u64>, least: atomic<i64>, most: atomic<u64>, float: atomic<f32> }
@group(0) @binding(0) var<storage> words: array<u64>;
@group(0) @binding(1) var<storage> floats: array<f32>;
@group(0) @binding(2) var<storage, read_write> totals: Totals;
@group(0) @binding(3) var<storage, read_write> own: array<atomic<i64>>;
@group(0) @binding(4) var<storage, read_write> own_floats: array<atomic<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let x = words[id.x];
    atomicAdd(&totals.sum, x);
    atomicXor(&totals.mask, x);
    atomicMin(&totals.least, i64(x) / 3);
    atomicMax(&totals.most, x / 3);
    atomicAdd(&totals.float, floats[id.x]);
    atomicSub(&totals.float, 0.5);
    let before = atomicExchange(&own[id.x], i64(x));
    atomicSub(&own[id.x], before + atomicCompareExchangeWeak(&own[id.x], i64(x) + 1, 0).old_value / 2);
    let loaded = atomicLoad(&own_floats[id.x]);
    atomicStore(&own_floats[id.x], loaded + 0.25);
    let stored = atomicExchange(&own_floats[id.x], floats[id.x]);
    atomicAdd(&own_floats[id.x], 4 * stored - loaded);
}
