// Each row's loss, times `share`. The logits are replaced with their gradient.

const LOG2_E = 1.4426950409;
const NEVER = -1e30;
const PLACES = vec4(0u, 1, 2, 3);

@group(0) @binding(0) var<uniform> share: f32;
// A row goes on past the vocabulary with padding.
@group(0) @binding(1) var<uniform> vocabulary: u32;
@group(0) @binding(2) var<storage> targets: array<u32>;
@group(0) @binding(3) var<storage, read_write> logits: array<Reals>;
@group(0) @binding(4) var<storage, read_write> losses: array<f32>;

// In base 2.
fn logit(stored: Reals, i: u32) -> vec4f {
    let v = widen(stored) * LOG2_E;
    if 4 * i + 4 <= vocabulary { return v; }
    return select(vec4(NEVER), v, 4 * i + PLACES < vec4(vocabulary));
}

// A lane takes a vector from each quarter of the row at a time, so that enough loads are in flight.
@compute @workgroup_size(LANES, ROWS)
fn cross_entropy(@builtin(global_invocation_id) id: vec3u) {
    let rows = arrayLength(&targets);
    let quarter = arrayLength(&logits) / rows / 4;
    let row = id.y * 4 * quarter;
    let end = select(0, quarter, id.y < rows);

    var top = NEVER;
    var powers = vec4f();
    for (var i = id.x; i < end; i += LANES) {
        var stored = array<Reals, 4>();
        var v = mat4x4f();
        for (var q = 0u; q < 4; q++) { stored[q] = logits[row + i + q * quarter]; }
        for (var q = 0u; q < 4; q++) { v[q] = logit(stored[q], i + q * quarter); }
        let most = max(max(v[0], v[1]), max(v[2], v[3]));
        let next = max(top, max(max(most.x, most.y), max(most.z, most.w)));
        powers *= exp2(top - next);
        for (var q = 0u; q < 4; q++) { powers += exp2(v[q] - next); }
        top = next;
    }
    let row_top = across(id, vec2(top), true).x;
    let log_sum = row_top + log2(row_sums(id, powers * exp2(top - row_top), vec4f()).x);

    let right = targets[min(id.y, rows - 1)];
    for (var i = id.x; i < end; i += LANES) {
        var stored = array<Reals, 4>();
        for (var q = 0u; q < 4; q++) { stored[q] = logits[row + i + q * quarter]; }
        for (var q = 0u; q < 4; q++) {
            let at = i + q * quarter;
            let log_chance = logit(stored[q], at) - log_sum;
            var d = exp2(log_chance);
            if at == right / 4 {
                let is_right = 4 * at + PLACES == vec4(right);
                losses[id.y] = -sum(select(vec4f(), log_chance, is_right)) / LOG2_E * share;
                d -= vec4f(is_right);
            }
            logits[row + at] = narrow(d * share);
        }
    }
}
