// Each row's loss, times `share`. The logits are replaced with their gradient.

const VECTORS = 256u / 4;

@group(0) @binding(0) var<uniform> share: f32;
@group(0) @binding(1) var<storage> targets: array<u32>;
@group(0) @binding(2) var<storage, read_write> logits: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> losses: array<f32>;

@compute @workgroup_size(LANES, 4)
fn cross_entropy(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y * VECTORS;
    var most = logits[row + id.x];
    for (var i = id.x; i < VECTORS; i += LANES) { most = max(most, logits[row + i]); }
    let top = row_max(id, most);

    var sum = vec4f();
    for (var i = id.x; i < VECTORS; i += LANES) { sum += exp(logits[row + i] - top); }
    let log_sum = top + log(row_sum(id, sum));

    let right = targets[id.y];
    for (var i = id.x; i < VECTORS; i += LANES) {
        let log_chance = logits[row + i] - log_sum;
        if i == right / 4 { losses[id.y] = -log_chance[right % 4] * share; }
        let one_hot = vec4f(4 * i + vec4(0u, 1, 2, 3) == vec4(right));
        logits[row + i] = (exp(log_chance) - one_hot) * share;
    }
}
