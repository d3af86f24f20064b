// The softmax of attention, in place. A row is one query, which sees the keys up to its own place.

const NEVER = -1e30;

@group(0) @binding(0) var<uniform> context: u32;
@group(0) @binding(1) var<uniform> scale: f32;

@group(0) @binding(2) var<storage, read_write> scores: array<vec4f>;

fn masked(row: u32, i: u32, query: u32) -> vec4f {
    return select(vec4(NEVER), scores[row + i] * scale, 4 * i + vec4(0u, 1, 2, 3) <= vec4(query));
}

@compute @workgroup_size(LANES, 4)
fn causal_softmax(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y * (context / 4);
    let query = id.y % context;
    let seen = query / 4 + 1;
    var most = vec4(NEVER);
    for (var i = id.x; i < seen; i += LANES) { most = max(most, masked(row, i, query)); }
    let top = row_max(id, most);

    var sum = vec4f();
    for (var i = id.x; i < seen; i += LANES) { sum += exp(masked(row, i, query) - top); }
    let share = 1 / row_sum(id, sum);

    for (var i = id.x; i < context / 4; i += LANES) {
        var weight = vec4f();
        if i < seen { weight = exp(masked(row, i, query) - top) * share; }
        scores[row + i] = weight;
    }
}

@group(0) @binding(2) var<storage> weights: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> gradient: array<vec4f>;

// Turns the gradient of the weights into that of the scores.
@compute @workgroup_size(LANES, 4)
fn causal_softmax_backward(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y * (context / 4);
    let seen = id.y % context / 4 + 1;
    var sum = vec4f();
    for (var i = id.x; i < seen; i += LANES) { sum += weights[row + i] * gradient[row + i]; }
    let expected = row_sum(id, sum);

    for (var i = id.x; i < context / 4; i += LANES) {
        var d = vec4f();
        if i < seen { d = weights[row + i] * (gradient[row + i] - expected) * scale; }
        gradient[row + i] = d;
    }
}
