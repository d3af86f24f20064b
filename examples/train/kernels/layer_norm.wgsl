// y = (x - mean) / deviation * gain + bias, for each row. `weights` is the gains, then the biases.

const EPSILON = 1e-5;

@group(0) @binding(0) var<storage> weights: array<vec4f>;

@group(0) @binding(1) var<storage> x: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> keep_normal: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> keep_scale: array<f32>;

@compute @workgroup_size(LANES, 4)
fn layer_norm(@builtin(global_invocation_id) id: vec3u) {
    let width = arrayLength(&weights) / 2;
    let row = id.y * width;
    var sum = vec4f();
    for (var i = id.x; i < width; i += LANES) { sum += x[row + i]; }
    let mean = row_sum(id, sum) / f32(4 * width);

    var squares = vec4f();
    for (var i = id.x; i < width; i += LANES) { squares += (x[row + i] - mean) * (x[row + i] - mean); }
    let scale = inverseSqrt(row_sum(id, squares) / f32(4 * width) + EPSILON);

    if id.x == 0 { keep_scale[id.y] = scale; }
    for (var i = id.x; i < width; i += LANES) {
        let normal = (x[row + i] - mean) * scale;
        keep_normal[row + i] = normal;
        y[row + i] = normal * weights[i] + weights[width + i];
    }
}

@group(0) @binding(1) var<storage> normal: array<vec4f>;
@group(0) @binding(2) var<storage> dy: array<vec4f>;
@group(0) @binding(3) var<storage> scale: array<f32>;
@group(0) @binding(4) var<storage, read_write> dx: array<vec4f>;

// Adds to `dx`, which already holds the gradient that came down the residual path.
@compute @workgroup_size(LANES, 4)
fn layer_norm_backward(@builtin(global_invocation_id) id: vec3u) {
    let width = arrayLength(&weights) / 2;
    let row = id.y * width;
    var sum = vec4f();
    var aligned = vec4f();
    for (var i = id.x; i < width; i += LANES) {
        let d = dy[row + i] * weights[i];
        sum += d;
        aligned += d * normal[row + i];
    }
    let mean = row_sum(id, sum) / f32(4 * width);
    let slope = row_sum(id, aligned) / f32(4 * width);
    for (var i = id.x; i < width; i += LANES) {
        dx[row + i] += (dy[row + i] * weights[i] - mean - normal[row + i] * slope) * scale[id.y];
    }
}

@group(0) @binding(0) var<uniform> row_vectors: u32;
@group(0) @binding(3) var<storage, read_write> parts: array<vec4f>;

// The gradient of `weights`, in parts that are still to be summed. Each `id.y` makes one.
@compute @workgroup_size(32)
fn layer_norm_gradient(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    if id.x >= row_vectors { return; }
    var gain = vec4f();
    var bias = vec4f();
    for (var at = id.y * row_vectors + id.x; at < arrayLength(&dy); at += groups.y * row_vectors) {
        gain += dy[at] * normal[at];
        bias += dy[at];
    }
    parts[2 * id.y * row_vectors + id.x] = gain;
    parts[(2 * id.y + 1) * row_vectors + id.x] = bias;
}
