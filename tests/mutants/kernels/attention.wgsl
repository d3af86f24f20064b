// Causal attention over n positions of width 4, with an online softmax over tiles of 64 keys.
// Each head has its queries, keys and values one after the other.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> keys: array<vec4f, 64>;
var<workgroup> values: array<vec4f, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    let head = group.y * 3 * n;
    let position = group.x * 64 + me;
    var query = vec4f();
    if position < n {
        for (var k = 0u; k < 4; k++) { query[k] = x[(head + position) * 4 + k]; }
    }
    var most = -3.0e38;
    var weights = 0.0;
    var sum = vec4f();
    for (var first = 0u; first <= group.x * 64; first += 64) {
        if first + me < n {
            for (var k = 0u; k < 4; k++) {
                keys[me][k] = x[(head + n + first + me) * 4 + k];
                values[me][k] = x[(head + 2 * n + first + me) * 4 + k];
            }
        }
        workgroupBarrier();
        for (var j = 0u; j < 64; j++) {
            if first + j <= position {
                let score = dot(query, keys[j]);
                let raised = max(most, score);
                weights = weights * exp(most - raised) + exp(score - raised);
                sum = sum * exp(most - raised) + values[j] * exp(score - raised);
                most = raised;
            }
        }
        workgroupBarrier();
    }
    if position < n {
        for (var k = 0u; k < 4; k++) { y[(group.y * n + position) * 4 + k] = sum[k] / weights; }
    }
}
