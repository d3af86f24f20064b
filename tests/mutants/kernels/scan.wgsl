// An inclusive prefix sum in one pass, with decoupled look-back.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<u32>;
// The next tile, and then for each tile a sum times four and what it is the sum of.
@group(0) @binding(3) var<storage, read_write> states: array<atomic<u32>>;
const OWN = 1u;
const ALL = 2u;
var<workgroup> sums: array<u32, 128>;
var<workgroup> ticket: u32;
var<workgroup> earlier: u32;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) me: u32) {
    if me == 0 {
        let next = atomicAdd(&states[0], 1u);
        ticket = next;
    }
    workgroupBarrier();
    let tile = ticket;
    let i = tile * 128 + me;
    if i < n { sums[me] = x[i]; }
    workgroupBarrier();
    for (var step = 1u; step < 128; step *= 2) {
        var other = 0u;
        if me >= step { other = sums[me - step]; }
        workgroupBarrier();
        sums[me] += other;
        workgroupBarrier();
    }
    if me == 0 {
        atomicStore(&states[tile + 1], sums[127] * 4 + OWN);
        var look = tile;
        var sum = 0u;
        for (var tries = 0; tries < 1000 && look > 0; tries++) {
            let state = atomicLoad(&states[look]);
            if state == 0 { continue; }
            sum += state / 4;
            look--;
            if state % 4 == ALL { look = 0; }
        }
        // Nothing promises that another workgroup gets on, so this one may have to do its work.
        for (var j = 0u; j < min(look * 128, n); j++) { sum += x[j]; }
        atomicStore(&states[tile + 1], (sum + sums[127]) * 4 + ALL);
        earlier = sum;
    }
    workgroupBarrier();
    if i < n { y[i] = earlier + sums[me]; }
}
